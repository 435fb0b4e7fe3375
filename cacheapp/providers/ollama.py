"""Ollama's own chat and generate."""

import re
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import Api, Choice, Stream


def read(body: Node) -> Reply:
    message = body["message"] or body
    functions = [call["function"] for call in message["tool_calls"]]
    choice = Choice(
        text=message["content"].text or message["response"].text,
        finish=base.finish(body["done_reason"], {}) if body["done"] else None,
        tool_calls=[base.tool_call(function["name"], function["arguments"]) for function in functions],
        reasoning=message["thinking"].text,
    )
    return base.reply(body, [choice], base.reported(body["prompt_eval_count"].count, body["eval_count"].count))


def fold(stream: Stream) -> tuple[Any, bool]:
    last = stream.events[-1] if stream.events else Node(None)
    pieces = [event["message"] or event for event in stream.events]
    message = {
        **base.joined(pieces, ("content", "response", "thinking")),
        "tool_calls": [call.value for piece in pieces for call in piece["tool_calls"]],
    }
    return {**last.mapping, "message": message}, bool(last["done"])


GENERATE = Api(
    name="ollama",
    path="api/(?:chat|generate)",
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"done": ?true'),
    streams_by_default=True,
    expects_json=lambda body: bool(body["format"]),
    # With nothing to answer, the call loads or unloads the model.
    side_effect=lambda body: None if body["messages"] or body["prompt"] or body["images"] else "keep_alive",
    # The Go client adds the time.
    volatile_parameters=("ts",),
    error=lambda status, code, message: {"error": message},
)
