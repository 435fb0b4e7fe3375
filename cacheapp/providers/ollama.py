"""Ollama's own chat, generate and embed."""

import re
from dataclasses import replace
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, embeddings
from cacheapp.providers.base import Api, Choice, End, Stream


def read(body: Node) -> Reply:
    message = body["message"] or body
    functions = [call["function"] for call in message["tool_calls"]]
    choice = Choice(
        text=message["content"].text or message["response"].text,
        finish=base.finish(body["done_reason"], {}) if body["done"] else None,
        tool_calls=[base.tool_call(function["name"], function["arguments"]) for function in functions],
        reasoning=message["thinking"].text,
        media=[media.encoded("image", image.text) for image in (body["image"], *message["images"]) if image.text],
    )
    return base.reply(body, [choice], base.reported(body["prompt_eval_count"].count, body["eval_count"].count))


def fold(stream: Stream) -> tuple[Any, End]:
    last = stream.events[-1] if stream.events else Node(None)
    pieces = [event["message"] or event for event in stream.events]
    message = {
        **base.joined(pieces, ("content", "response", "thinking")),
        "tool_calls": [call.value for piece in pieces for call in piece["tool_calls"]],
    }
    return {**last.mapping, "message": message}, End.PROPER if last["done"] else End.MISSING


GENERATE = Api(
    name="ollama",
    path="api/(?:chat|generate)",
    shapes=("model keep_alive",),
    read=read,
    fold=fold,
    is_unfinished=lambda body: body["done"].value is False,
    end_marker=re.compile(rb'"done": ?true'),
    streams_by_default=True,
    expects_json=lambda body: bool(body["format"]),
    # With nothing to answer, the call loads or unloads the model.
    side_effect=lambda body: None if body["messages"] or body["prompt"] or body["images"] else "keep_alive",
    # The Go client adds the time.
    volatile_parameters=("ts",),
    error=lambda status, code, message: {"error": message},
)
# The older /api/embeddings ends as OpenAI's route does, and is read there.
EMBED = replace(
    embeddings.EMBEDDINGS,
    name="ollama-embed",
    path="api/embed",
    side_effect=lambda body: None if body["input"] else "keep_alive",
    volatile_parameters=GENERATE.volatile_parameters,
    error=GENERATE.error,
)
