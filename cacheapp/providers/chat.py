"""OpenAI Chat Completions and the older Completions, as Azure and compatible servers send them too."""

import re
from collections import defaultdict
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import FILTERED, STOP, TOOL_CALLS, Api, Choice, Stream

FINISH = {"function_call": TOOL_CALLS}
_TEXT_FIELDS = ("content", "refusal", "reasoning_content")


def read(body: Node) -> Reply:
    usage = body["usage"]
    counts = base.reported(
        usage["prompt_tokens"].count,
        usage["completion_tokens"].count,
        usage["completion_tokens_details"]["reasoning_tokens"].count,
        usage["prompt_tokens_details"]["cached_tokens"].count,
    )
    return base.reply(body, [_choice(choice) for choice in body["choices"]], counts)


def _choice(choice: Node) -> Choice:
    message = choice["message"]
    functions = [call["function"] or call["custom"] for call in message["tool_calls"]]
    if message["function_call"]:
        functions.append(message["function_call"])
    content = message["content"]
    return Choice(
        text=content.text or "".join(part["text"].text for part in content) or choice["text"].text,
        finish=FILTERED if message["refusal"] else base.finish(choice["finish_reason"], FINISH),
        tool_calls=[base.tool_call(call["name"], call["arguments"] or call["input"]) for call in functions],
        reasoning=message["reasoning_content"].text,
    )


def fold(stream: Stream) -> tuple[Any, bool]:
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        body.update({name: value for name, value in event.mapping.items() if value})
        for piece in event["choices"]:
            pieces[piece["index"].count or 0].append(piece)
    body["choices"] = [_fold_choice(pieces[index]) for index in sorted(pieces)]
    return body, stream.done


def _fold_choice(pieces: list[Node]) -> dict[str, Any]:
    deltas = [piece["delta"] for piece in pieces]
    calls: dict[int, list[Node]] = defaultdict(list)
    for delta in deltas:
        for call in delta["tool_calls"]:
            calls[call["index"].count or 0].append(call["function"] or call["custom"])
        if delta["function_call"]:
            calls[0].append(delta["function_call"])
    functions = [base.joined(calls[index], ("name", "arguments", "input")) for index in sorted(calls)]
    message = {**base.joined(deltas, _TEXT_FIELDS), "tool_calls": [{"function": call} for call in functions]}
    # Some gateways end every stream with a `stop` of their own.
    reasons = [piece["finish_reason"].value for piece in pieces if piece["finish_reason"]]
    reason = next((each for each in reasons if each not in (STOP, TOOL_CALLS)), reasons[0] if reasons else None)
    return {"message": message, "finish_reason": reason, **base.joined(pieces, ("text",))}


_DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")

CHAT = Api(
    name="chat",
    path="chat/completions",
    read=read,
    fold=fold,
    end_marker=_DONE,
    names_state=lambda body: "audio" if any(message["audio"]["id"] for message in body["messages"]) else None,
)
COMPLETIONS = Api(name="completions", path="completions", read=read, fold=fold, end_marker=_DONE)
