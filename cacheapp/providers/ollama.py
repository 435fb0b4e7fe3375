"""Ollama's own chat and generate."""

from typing import Any

from cacheapp.core.reply import Reply
from cacheapp.providers import reading
from cacheapp.providers.reading import Choice, Node, Stream


def read(body: Node) -> Reply:
    message = body["message"] or body
    functions = [call["function"] for call in message["tool_calls"]]
    choice = Choice(
        text=message["content"].text or message["response"].text,
        finish=reading.finish(body["done_reason"], {}) if body["done"] else None,
        tool_calls=[reading.tool_call(function["name"], function["arguments"]) for function in functions],
        reasoning=message["thinking"].text,
    )
    return reading.reply(body, [choice], reading.reported(body["prompt_eval_count"].count, body["eval_count"].count))


def fold(stream: Stream) -> tuple[Any, bool]:
    last = stream.events[-1] if stream.events else Node(None)
    pieces = [event["message"] or event for event in stream.events]
    message = {
        **reading.joined(pieces, ("content", "response", "thinking")),
        "tool_calls": [call.value for piece in pieces for call in piece["tool_calls"]],
    }
    return {**last.mapping, "message": message}, bool(last["done"])
