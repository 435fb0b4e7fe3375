"""Anthropic Messages, its token count, and the older Text Completions."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, scoring, text_models
from cacheapp.providers.base import ERROR, FILTERED, LENGTH, STOP, TOOL_CALLS, Api, Choice, End, Stream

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
        finish=ERROR if failed else base.finish(body["stop_reason"], FINISH),
        tool_calls=[
            base.tool_call(block["name"], block["input"]) for block in blocks if block["type"].text.endswith("tool_use")
        ],
        reasoning="".join(block["thinking"].text for block in blocks),
    )
    usage = body["usage"]
    counts = base.reported(
        base.total(usage["input_tokens"], usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]),
        usage["output_tokens"].count,
        usage["output_tokens_details"]["thinking_tokens"].count,
        usage["cache_read_input_tokens"].count,
        cache_write=usage["cache_creation_input_tokens"].count,
        cache_write_1h=usage["cache_creation"]["ephemeral_1h_input_tokens"].count,
        web_searches=usage["server_tool_use"]["web_search_requests"].count or None,
        tier=base.tier(usage["speed"], usage["service_tier"]),
        cost=base.reported_cost(usage),
    )
    return base.reply(body, [choice], counts)


def fold(stream: Stream) -> tuple[Any, End]:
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
    return body, End.PROPER if any(event["type"].text == "message_stop" for event in stream.events) else End.MISSING


def _fold_block(pieces: list[Node]) -> dict[str, Any]:
    block = {**pieces[0].mapping, **base.joined(pieces, ("text", "thinking", "partial_json"))}
    return {**block, "input": block["partial_json"] or block.get("input")}


_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _error(status: int, code: str, message: str) -> object:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


MESSAGES = Api(
    name="anthropic",
    path="v1/messages",
    shapes=("messages max_tokens",),
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"type": ?"message_stop"|event: ?message_stop'),
    state_fields=("container", "thread", "resumption", "fallbackcredittoken"),
    side_effect=lambda body: "prompt cache" if body["max_tokens"].value == 0 else None,
    key_header="x-api-key",
    error=_error,
    error_event=b"event: error\n",
)
COMPLETE = replace(
    MESSAGES,
    name="anthropic-complete",
    path="v1/complete",
    shapes=("prompt max_tokens_to_sample",),
    read=text_models.read,
    fold=text_models.fold,
    end_marker=None,
)
COUNT = replace(
    scoring.COUNT,
    name="anthropic-tokens",
    path="v1/messages/count_tokens|publishers/anthropic/models/count-tokens:rawPredict",
    shapes=(),
    key_header=MESSAGES.key_header,
    error=_error,
)
