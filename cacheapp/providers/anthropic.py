"""Anthropic Messages."""

from collections import defaultdict
from typing import Any

from cacheapp.core.reply import Reply
from cacheapp.providers import reading
from cacheapp.providers.reading import ERROR, FILTERED, LENGTH, STOP, TOOL_CALLS, Choice, Node, Stream

FINISH = {
    "end_turn": STOP,
    "stop_sequence": STOP,
    "tool_use": TOOL_CALLS,
    "max_tokens": LENGTH,
    "model_context_window_exceeded": LENGTH,
    "refusal": FILTERED,
    "schema_enforcement_failed": ERROR,
}
# Of a tool that the provider runs. The model answers without its result, and might not next time.
_PASSING_ERRORS = ("too_many_requests", "unavailable")


def read(body: Node) -> Reply:
    blocks = list(body["content"])
    failed = any(block["content"]["error_code"].text in _PASSING_ERRORS for block in blocks)
    choice = Choice(
        text="".join(block["text"].text for block in blocks if block["type"].text == "text"),
        finish=ERROR if failed else reading.finish(body["stop_reason"], FINISH),
        tool_calls=[
            reading.tool_call(block["name"], block["input"])
            for block in blocks
            if block["type"].text.endswith("tool_use")
        ],
        reasoning="".join(block["thinking"].text for block in blocks),
    )
    usage = body["usage"]
    counts = reading.reported(
        reading.total(usage["input_tokens"], usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]),
        usage["output_tokens"].count,
        usage["output_tokens_details"]["thinking_tokens"].count,
        usage["cache_read_input_tokens"].count,
    )
    return reading.reply(body, [choice], counts)


def fold(stream: Stream) -> tuple[Any, bool]:
    body: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        kind = event["type"].text
        if kind in ("message_start", "message_delta"):
            body.update((event["message"] or event["delta"]).mapping)
            counts = (event["message"]["usage"] or event["usage"]).mapping
            usage.update({name: count for name, count in counts.items() if count is not None})
        elif kind in ("content_block_start", "content_block_delta"):
            pieces[event["index"].count or 0].append(event["content_block"] or event["delta"])
    opening = [block.value for block in Node(body)["content"]]
    body.update(usage=usage, content=opening + [_fold_block(pieces[index]) for index in sorted(pieces)])
    return body, any(event["type"].text == "message_stop" for event in stream.events)


def _fold_block(pieces: list[Node]) -> dict[str, Any]:
    block = {**pieces[0].mapping, **reading.joined(pieces, ("text", "thinking", "partial_json"))}
    return {**block, "input": block["partial_json"] or block.get("input")}
