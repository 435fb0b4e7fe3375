"""Finds the question among the fields of a request to any model API."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from cacheapp.core.jsontext import Node

INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction", "preamble")
_QUESTIONS = ("messages", "input", "contents", "prompt")
_OTHER_QUESTIONS = (
    *("inputText", "texts", "inputs", "text", "content", "instances", "document", "text_prompts", "images"),
    *("inputImage", "textToImageParams", "imageVariationParams", "inPaintingParams", "singleEmbeddingParams"),
)
# A question in two halves: what is asked, and what it is asked about.
_PAIRS = (
    *(("query", "documents"), ("query", "texts"), ("query", "records"), ("queries", "sources")),
    *(("prompt", "file"), ("prompt", "file_url"), ("prompt", "image"), ("prompt", "image[]")),
)
CONVERSATION = (
    *(*_QUESTIONS, "message", "inputText", "inputs", "texts", "query", "chat_history", "requests"),
    *(name for name in chain(_OTHER_QUESTIONS, *_PAIRS) if name != "text"),
)
"""The fields that hold a question, the most telling first. `text` is not among them: it is also a setting."""


def prompt(fields: Mapping[str, Any]) -> Any:
    """The messages, text or documents that a request asks about, after its instructions. None if it has none."""
    body = Node(dict(fields))
    # A token count wraps the request that it counts.
    body = body["input"]["converse"] or body["generateContentRequest"] or body
    asked = _question(body)
    system = [{"role": "system", "content": body[name].value} for name in INSTRUCTIONS if body[name]]
    if not system:
        return asked
    return system + (asked if isinstance(asked, list) else [{"role": "user", "content": asked}])


def parameters(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a request that are not its question."""
    asked = {*INSTRUCTIONS, *CONVERSATION, *(() if isinstance(fields.get("text"), dict) else ("text",))}
    return {name: value for name, value in fields.items() if name not in asked}


def _question(body: Node) -> Any:
    if pair := next((pair for pair in _PAIRS if body[pair[1]] and (body[pair[0]] or pair[0] == "prompt")), None):
        return {name: body[name].value for name in pair if body[name]}
    if asked := next(filter(None, (body[name] for name in _QUESTIONS)), None):
        return asked.value
    if body["message"] or body["chat_history"]:
        turns = [{"role": turn["role"].text.lower(), "content": turn["message"].value} for turn in body["chat_history"]]
        return [*turns, {"role": "user", "content": body["message"].value}]
    if body["requests"]:
        return [request["content"].value for request in body["requests"]]
    return next(filter(None, (body[name] for name in _OTHER_QUESTIONS)), body["prompt"]).value
