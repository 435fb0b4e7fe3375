"""Cohere's chat, generate and embed. Other providers answer at /v1/chat too, in OpenAI's shape."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply, Usage
from cacheapp.providers import base, chat, embeddings
from cacheapp.providers.base import ERROR, FILTERED, LENGTH, STOP, TOOL_CALLS, Api, Choice, End, Stream

FINISH = {
    "COMPLETE": STOP,
    "STOP_SEQUENCE": STOP,
    "TOOL_CALL": TOOL_CALLS,
    "MAX_TOKENS": LENGTH,
    "ERROR_LIMIT": LENGTH,
    "ERROR_TOXIC": FILTERED,
    **dict.fromkeys(("ERROR", "TIMEOUT", "USER_CANCEL"), ERROR),
}


def _read_v2(body: Node) -> Reply:
    message = body["message"]
    functions = [call["function"] for call in message["tool_calls"]]
    choice = Choice(
        text=message["content"].text or "".join(part["text"].text for part in message["content"]),
        finish=base.finish(body["finish_reason"], FINISH),
        tool_calls=[base.tool_call(function["name"], function["arguments"]) for function in functions],
        reasoning="".join(part["thinking"].text for part in message["content"]) or message["tool_plan"].text,
    )
    return base.reply(body, [choice], _usage(body["usage"]))


def _fold_v2(stream: Stream) -> tuple[Any, End]:
    deltas = [event["delta"]["message"] for event in stream.events]
    calls: dict[int, list[Node]] = defaultdict(list)
    for event, delta in zip(stream.events, deltas, strict=True):
        if function := delta["tool_calls"]["function"]:
            calls[event["index"].count or 0].append(function)
    message = {
        **base.joined(deltas, ("tool_plan",)),
        "content": [base.joined([delta["content"] for delta in deltas], ("text", "thinking"))],
        "tool_calls": [{"function": base.joined(calls[index], ("name", "arguments"))} for index in sorted(calls)],
    }
    last = next((event for event in reversed(stream.events) if event["type"].text == "message-end"), Node(None))
    id = next((event["id"].text for event in stream.events if event["id"]), None)
    return {**last["delta"].mapping, "id": id, "message": message}, End.PROPER if last else End.MISSING


def read_v1(body: Node) -> Reply:
    if "choices" in body.mapping:
        return chat.read(body)
    choices = [
        Choice(
            text=each["text"].text,
            finish=base.finish(each["finish_reason"] or body["finish_reason"], FINISH),
            tool_calls=[base.tool_call(call["name"], call["parameters"]) for call in each["tool_calls"]],
        )
        for each in list(body["generations"]) or [body]
    ]
    return base.reply(body, choices, _usage(body["meta"]), id="response_id" if body["response_id"] else "id")


def fold_v1(stream: Stream) -> tuple[Any, End]:
    if any(event["choices"] for event in stream.events):
        return chat.fold(stream)
    pieces = [piece for event in stream.events for piece in list(event["generations"]) or [event]]
    last = next((piece for piece in reversed(pieces) if piece["finish_reason"]), Node(None))
    said = [piece for piece in pieces if piece["event_type"].text in ("", "text-generation")]
    # The last event repeats the whole response, except on Bedrock.
    body = {**base.joined(said, ("text",)), **last["response"].mapping, "finish_reason": last["finish_reason"].value}
    return body, End.PROPER if last else End.MISSING


def _usage(usage: Node) -> Usage:
    """The billed counts, which leave out Cohere's own preamble."""
    counts = usage["billed_units"] or usage["tokens"]
    return base.reported(
        counts["input_tokens"].count, counts["output_tokens"].count, usage["tokens"]["reasoning_tokens"].count
    )


def _is_unfinished(body: Node) -> bool:
    return chat.is_unfinished(body) or any(
        FINISH.get(each["finish_reason"].text) == ERROR for each in (body, *body["generations"])
    )


def _v1_stream_error(message: str) -> object:
    ending = {"event_type": "stream-end", "is_finished": True, "finish_reason": "ERROR"}
    return {**ending, "response": {"text": ""}, "error": {"message": message}}


CHAT = Api(
    name="cohere",
    path="v2/chat",
    shapes=base.NAMES_A_MODEL,
    read=_read_v2,
    fold=_fold_v2,
    is_unfinished=_is_unfinished,
    end_marker=base.DONE,
    error=base.plain_error,
    error_event=b"event: message-end\n",
    stream_error=lambda message: {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": message}},
)
V1 = Api(
    name="cohere-v1",
    path="v1/(?:chat|generate)",
    shapes=("prompt max_tokens", "message preamble", "message chat_history"),
    read=read_v1,
    fold=fold_v1,
    is_unfinished=_is_unfinished,
    end_marker=base.DONE,
    names_state=lambda body: next((name for name in ("conversation_id", "connectors") if body[name]), None),
    # It chooses between server-sent events and lines of JSON.
    reply_headers=("accept",),
    error=base.plain_error,
    error_event=b"event: error\n",
    stream_error=_v1_stream_error,
)
EMBED = replace(embeddings.EMBEDDINGS, name="cohere-embed", path="v[12]/embed", error=base.plain_error)
