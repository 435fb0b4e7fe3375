"""OpenAI Chat Completions and the older Completions, as Azure, Mistral's FIM and compatible servers send them too."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply, ToolCall
from cacheapp.providers import base
from cacheapp.providers.base import ERROR, FILTERED, STOP, TOOL_CALLS, Api, Choice, End, Stream

FINISH = {"function_call": TOOL_CALLS}
_BROKEN_OFF = (ERROR, "abort", "insufficient_system_resource", "network_error")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_NOT_TEXT = (*_THOUGHTS, "image_url", "image", "audio", "output_audio", "reference", "refusal")


def read(body: Node) -> Reply:
    usage = body["usage"] or body["x_groq"]["usage"]
    asked, answered, details = (
        usage["prompt_tokens"].count,
        usage["completion_tokens"].count,
        usage["prompt_tokens_details"],
    )
    reasoning = usage["completion_tokens_details"]["reasoning_tokens"].count
    if reasoning and answered is not None and usage["total_tokens"].count == (asked or 0) + answered + reasoning:
        # xAI counts reasoning beside the completion, and not within it.
        answered += reasoning
    cached = (details["cached_tokens"] if details else usage["prompt_cache_hit_tokens"]).count
    counts = base.reported(
        asked,
        answered,
        reasoning,
        cached,
        cache_write=details["cache_write_tokens"].count,
        input_audio=details["audio_tokens"].count or None,
        output_audio=usage["completion_tokens_details"]["audio_tokens"].count or None,
        output_image=usage["completion_tokens_details"]["image_tokens"].count or None,
        tier=base.tier(body["service_tier"]),
        cost=base.reported_cost(usage),
    )
    calls = [_tool_calls(choice["message"]) for choice in body["choices"]]
    has_calls = any(calls)
    return base.reply(body, [_choice(*each, has_calls) for each in zip(body["choices"], calls, strict=True)], counts)


def _tool_calls(message: Node) -> list[ToolCall]:
    functions = [_function(call) for call in message["tool_calls"]]
    # Some servers fill every field of a message, with blanks.
    if any(message["function_call"].mapping.values()):
        functions.append(message["function_call"])
    return [base.tool_call(call["name"], call["arguments"] or call["input"]) for call in functions]


def _function(call: Node) -> Node:
    return call["custom"] if call["custom"]["name"] else call["function"] or call["custom"]


def _choice(choice: Node, calls: list[ToolCall], has_calls: bool) -> Choice:
    message = choice["message"]
    content, audio = message["content"], message["audio"]
    parts = list(message["pieces"]) or _parts(content)
    text = content.text or "".join(part["text"].text for part in content) or choice["text"].text
    # An entry holds its text beside `raw`, and an audit compares the two, so a stored body's text may never
    # change. Hence the rarer forms of content count only where 0.1 found a blank reply, and stored none.
    if not text.strip() and not has_calls:
        text = _text(content, parts) or audio["transcript"].text or text
    finish = base.finish(choice["finish_reason"], FINISH)
    return Choice(
        text=text,
        # A stream of audio ends with its expiry, in place of a finish reason.
        finish=FILTERED if message["refusal"] else finish or (STOP if audio["expires_at"] and audio["data"] else None),
        tool_calls=calls,
        reasoning=_reasoning(message, parts),
        media=_media(audio, [*parts, *message["images"]]),
        refusal=message["refusal"].text or "".join(part["refusal"].text for part in parts),
    )


def _parts(content: Node) -> list[Node]:
    return list(content) if isinstance(content.value, list) else [content] if content else []


def _text(content: Node, parts: list[Node]) -> str:
    """The text of content in parts. Some servers send structured output parsed, which reads as its JSON."""
    parsed = [part.value for part in parts if not _is_part(part)]
    if parsed and not content.text:
        return Node(json.dumps(content.value or parsed[0], ensure_ascii=False)).text
    return "".join(part.text or part["text"].text for part in parts if part["type"].text not in _THOUGHTS)


def _is_part(part: Node) -> bool:
    return (
        isinstance(part.value, str)
        or part["type"].text in ("text", "output_text", *_NOT_TEXT)
        or part.mapping.keys() == {"text"}
    )


def _reasoning(message: Node, parts: list[Node]) -> str:
    thoughts = [
        piece.text or piece["text"].text
        for part in parts
        if part["type"].text in _THOUGHTS
        for piece in _parts(part["thinking"] or part["summary"] or part["text"])
    ]
    details = [(each["text"] or each["summary"]).text for each in message["reasoning_details"]]
    given = (message[name].text for name in _REASONING_FIELDS)
    return next(filter(None, given), "") or "".join(thoughts) or "".join(details)


def _media(audio: Node, parts: list[Node]) -> list[str]:
    urls = [(part["image_url"]["url"] or part["image_url"]).text for part in parts]
    sounds = [[piece.text for piece in _parts(each["data"])] for each in (audio, *(part["audio"] for part in parts))]
    return [media.linked("image", url) for url in urls if url] + [
        media.encoded("audio", *each) for each in sounds if each
    ]


def fold(stream: Stream) -> tuple[Any, End]:
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        body.update({name: value for name, value in event.mapping.items() if value})
        for piece in event["choices"]:
            pieces[piece["index"].count or 0].append(piece)
    choices = body["choices"] = [_fold_choice(pieces[index]) for index in sorted(pieces)]
    if not choices and "value" in body:
        # Writer's completions are bare pieces of text, which only the connection's close ends.
        return {"choices": [{"text": base.joined(stream.events, ("value",))["value"]}]}, End.IRREGULAR
    if stream.done:
        return body, End.PROPER
    return body, End.IRREGULAR if choices and all(choice["finish_reason"] for choice in choices) else End.MISSING


def _fold_choice(pieces: list[Node]) -> dict[str, Any]:
    deltas = [piece["delta"] for piece in pieces]
    audio = [delta["audio"] for delta in deltas if delta["audio"]]
    message = {
        **base.joined(deltas, ("content", "refusal", *_REASONING_FIELDS)),
        **{name: [item.value for delta in deltas for item in delta[name]] for name in ("images", "reasoning_details")},
        "pieces": [part.value for delta in deltas for part in _parts(delta["content"])],
        "tool_calls": [{"id": call.id, "function": call.folded()} for call in _streamed_calls(deltas)],
        "audio": {
            **base.joined(audio, ("transcript",)),
            "data": [piece["data"].text for piece in audio if piece["data"]],
            "expires_at": any(piece["expires_at"] for piece in audio),
        },
    }
    # Some gateways end every stream with a `stop` of their own.
    reasons = [piece["finish_reason"].value for piece in pieces if piece["finish_reason"]]
    unusual = (each for each in reasons if base.finish(Node(each), {}) not in (STOP, TOOL_CALLS))
    return {
        "message": message,
        "finish_reason": next(unusual, reasons[0] if reasons else None),
        "error": any(piece["error"] for piece in pieces),
        **base.joined(pieces, ("text",)),
    }


@dataclass(slots=True)
class _StreamedCall:
    index: int
    id: str
    pieces: list[Node] = field(default_factory=list)

    def is_followed_by(self, call: Node) -> bool:
        """Whether `call` opens another call in the same place. Some servers give all one index, or none."""
        function = _function(call)
        if not function["name"] or not self.pieces[0]["name"]:
            return False
        if call["id"].text and self.id and call["id"].text != self.id:
            return True
        last = self.pieces[-1]["arguments"]
        is_whole = isinstance(last.value, dict) or last.text.endswith("}")
        if is_whole and (function["arguments"].mapping or function["arguments"].text.startswith("{")):
            return True
        return call["index"].count is None and not call["id"]

    def folded(self) -> dict[str, Any]:
        # A name may come in pieces, or again with each piece.
        name = "".join(dict.fromkeys(piece["name"].text for piece in self.pieces))
        parsed = next((piece["arguments"].value for piece in self.pieces if piece["arguments"].mapping), None)
        texts = base.joined(self.pieces, ("arguments", "input"))
        return {"name": name, "arguments": texts["arguments"] or parsed, "input": texts["input"]}


def _streamed_calls(deltas: list[Node]) -> list[_StreamedCall]:
    calls: list[_StreamedCall] = []
    by_index: dict[int, _StreamedCall] = {}
    by_id: dict[str, _StreamedCall] = {}
    for delta in deltas:
        legacy = delta["function_call"].mapping
        for piece in [*delta["tool_calls"], *[Node({"index": 0, "function": legacy})] * any(legacy.values())]:
            index, id = piece["index"].count, piece["id"].text
            call = (by_id.get(id) or (calls[-1] if calls else None)) if index is None else by_index.get(index)
            if call is None or call.is_followed_by(piece):
                call = _StreamedCall(len(calls) if index is None else index, id)
                calls.append(call)
                by_index[call.index] = call
                if id:
                    by_id[id] = call
            call.pieces.append(_function(piece))
    return sorted(calls, key=lambda call: call.index)


def is_unfinished(body: Node) -> bool:
    return any(choice["error"] or choice["finish_reason"].text in _BROKEN_OFF for choice in body["choices"])


CHAT = Api(
    name="chat",
    path="chat/completions",
    read=read,
    fold=fold,
    is_unfinished=is_unfinished,
    end_marker=base.DONE,
    names_state=lambda body: "audio" if any(message["audio"]["id"] for message in body["messages"]) else None,
)
COMPLETIONS = Api(
    name="completions",
    path="(?:fim/)?completions",
    shapes=("prompt", "agent_id messages"),
    read=read,
    fold=fold,
    is_unfinished=is_unfinished,
    end_marker=base.DONE,
)
