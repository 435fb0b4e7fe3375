"""Reads what a request to any model API asks: its prompt, as turns of text, tool calls, their results and media."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from cacheapp.core import jsontext, media
from cacheapp.core.jsontext import Node

TEXT, REASONING, TOOL_CALL, TOOL_RESULT, MEDIA, OTHER = "text", "reasoning", "call", "result", "media", "other"

REFUSAL = "refusal"
_ROLES = {"model": "assistant", "chatbot": "assistant", "ai": "assistant", "human": "user", "function": "tool"}
_LABELS = {"type", "role", "id", "status", "cache_control", "name", "tool_call_id", "refusal", "annotations"}
_LABELS |= {"tool_name", "is_error"}
_DEEPEST = 6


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


class Part(NamedTuple):
    """A tool call and its result have the tool's `name` and the call's `id`. The `text` of media is its base64."""

    kind: str
    text: str
    name: str = ""
    id: str = ""
    is_error: bool = False


class Message(NamedTuple):
    role: str
    parts: list[Part]
    name: str = ""


def read(prompt: object) -> list[Message]:
    """Nothing is left out: what is not understood is a part of the kind `OTHER`, as JSON."""
    if prompt is None:
        return []
    names: dict[str, str] = {}
    return [_turn(Node(item), names) for item in (prompt if isinstance(prompt, list) else [prompt])]


def answer(body: Node) -> list[Part]:
    """The parts of a reply's JSON, read as they would be if it were sent back as the assistant's turn."""
    choices = [choice["message"] or choice["content"] for choice in body["choices"] or body["candidates"]]
    turns = choices or [body["output"]["message"] or body["message"] or body["output"] or body["content"]]
    return [part for turn in read([each.value for each in turns]) for part in turn.parts]


def question(turns: list[Message]) -> str:
    """The last thing that the user wrote."""
    asked = (turn for turn in reversed(turns) if turn.role in ("user", ""))
    texts = ("\n".join(part.text for part in turn.parts if part.kind in (TEXT, OTHER)) for turn in asked)
    return next(filter(None, texts), "")


def _turn(message: Node, names: dict[str, str]) -> Message:
    role = message["role"].text.lower()
    role = _ROLES.get(role, role)
    if not role:
        parts = list(_parts(message, names))
        kinds = {part.kind for part in parts}
        return Message("tool" if TOOL_RESULT in kinds else "assistant" if kinds & {TOOL_CALL, REASONING} else "", parts)
    fields = dict(message.mapping)
    parts = [
        Part(REASONING, text)
        for name in ("reasoning_content", "reasoning", "thinking")
        if (text := Node(fields.pop(name, None)).text)
    ]
    for name in ("content", "parts", "images", "tool_calls"):
        parts += _parts(Node(fields.pop(name, None)), names)
    parts += [Part(REFUSAL, message["refusal"].text)] if message["refusal"].text else []
    if rest := {name: value for name, value in fields.items() if value and name not in _LABELS}:
        parts.append(Part(OTHER, jsontext.dump(rest)))
    if role == "tool":
        id, failed = message["tool_call_id"].text, _is_error(message)
        tool = names.get(id) or message["name"].text or message["tool_name"].text
        parts = [Part(TOOL_RESULT, part.text, tool, id, failed) if part.kind == TEXT else part for part in parts]
    if parts and all(part.kind == TOOL_RESULT for part in parts):
        return Message("tool", parts)
    return Message(role, parts, message["name"].text)


def _parts(block: Node, names: dict[str, str], depth: int = 0) -> Iterator[Part]:
    kind = block["type"].text
    if block.value is None or block.value == "":
        return
    if isinstance(block.value, str):
        yield Part(MEDIA if media.type_of(block.text) else TEXT, block.text)
    elif isinstance(block.value, list) and depth < _DEEPEST and not isinstance(next(iter(block.value), ""), int):
        for item in block:
            yield from _parts(item, names, depth + 1)
    elif call := _tool_call(block, kind):
        name, arguments = call["name"].text, call["arguments"] or call["input"] or call["args"]
        id = _call_id(block) or _call_id(call)
        names[id] = name
        yield Part(TOOL_CALL, arguments.text or jsontext.dump(arguments.value or {}), name, id)
    elif result := _tool_result(block, kind):
        id = _call_id(result)
        name = result["name"].text or names.get(id, "")
        inner = list(_parts(result["content"] or result["output"] or result["response"], names, depth + 1))
        for part in inner or [Part(TEXT, "")]:
            yield part if part.kind == MEDIA else Part(TOOL_RESULT, part.text, name, id, _is_error(result))
    elif kind == "refusal":
        yield Part(REFUSAL, block["refusal"].text)
    elif kind == "message" and block["content"] and depth < _DEEPEST:
        yield from _parts(block["content"], names, depth + 1)
    elif thought := block["thinking"] or block["reasoningContent"]["reasoningText"]["text"] or block["summary"]:
        yield Part(REASONING, thought.text or "\n".join(each["text"].text for each in thought))
    elif isinstance(block["text"].value, str):
        yield Part(REASONING if block["thought"] else TEXT, block["text"].text)
    elif block["parts"] and depth < _DEEPEST:
        yield from _parts(block["parts"], names, depth + 1)
    else:
        text = jsontext.dump(block.value)
        yield from [Part(MEDIA, data) for data in media.find(text)] or [Part(OTHER, text)]


def _call_id(block: Node) -> str:
    return (block["call_id"] or block["tool_use_id"] or block["toolUseId"] or block["id"]).text


def _is_error(result: Node) -> bool:
    return result["is_error"].value is True or result["status"].text == "error"


def _tool_call(block: Node, kind: str) -> Node:
    if kind.endswith(("tool_use", "function_call", "custom_tool_call")):
        return block
    return block["function"] or block["toolUse"] or block["functionCall"] or block["function_call"]


def _tool_result(block: Node, kind: str) -> Node:
    if kind.endswith(("tool_result", "_call_output")):
        return block
    return block["toolResult"] or block["functionResponse"] or block["function_response"]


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
