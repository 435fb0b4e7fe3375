"""Splits a body into its events, within limits: server-sent events, one JSON value a line, or AWS's binary frames."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_JSON_WEIGHT
from cacheapp.providers import eventstream
from cacheapp.providers.base import Api, Stream

# Not `str.splitlines`, which also splits at U+2028 and the like inside a reply's text.
_LINE_END = re.compile(r"\r\n|\n|\r")
_SSE_FIELDS = ("", "event", "id", "retry")
_MAX_LINES = 1_000_000

_SERVER_SENT = "text/event-stream"
_LINES = ("application/x-ndjson", "application/stream+json", "application/jsonl", "application/x-jsonlines")
_STREAMS = (_SERVER_SENT, *_LINES, eventstream.MEDIA_TYPE)


MAX_LIST = 50_000
MAX_ITEMS = 500_000
"""Over all of a body's lists, or all of a stream's events."""
# The lists that are read item by item. Others, such as vectors and log-probabilities, cost next to nothing.
_READ_LISTS = frozenset(
    {"choices", "candidates", "generations", "completions", "output", "outputs", "predictions", "results", "data"}
    | {"content", "parts", "pieces", "tool_calls", "summary", "thinking", "text", "reasoning_details", "bytes"}
    | {"images", "artifacts", "audio", "audio_data", "pages", "records", "rankings", "embeddings", "videoEmbeddings"}
)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_stream(content_type: str) -> bool:
    return media_type(content_type) in _STREAMS


def ends_an_event(content_type: str, tail: bytes) -> bool:
    """Whether a stream stops between two events. Text needs its last four bytes, and AWS's frames all of it."""
    kind = media_type(content_type)
    if kind == eventstream.MEDIA_TYPE:
        return eventstream.ends_a_frame(tail)
    return tail.endswith(b"\n" if kind in _LINES else (b"\n\n", b"\r\n\r\n", b"\r\r"))


def split(content_type: str, body: bytes) -> Stream | None:
    """None if the content type is not that of a stream."""
    kind = media_type(content_type)
    if kind not in _STREAMS:
        return None
    if kind == eventstream.MEDIA_TYPE:
        inner = eventstream.payload_parts(body)
        if inner is None:
            return eventstream.split(body)
        return split(_LINES[0] if inner.lstrip().startswith((b"{", b"[")) else _SERVER_SENT, inner)
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        return replace(_split_text(kind, body.decode("utf-8-sig", "replace")), irregular=True)
    return _split_text(kind, text)


def split_unlabelled(body: bytes) -> Stream | None:
    """The stream in a body whose content type does not announce one, if it opens with an event."""
    opening = body[:200].lstrip()
    if not opening.startswith((b"{", b"data:", b"event:", b":")):
        return None
    stream = split(_LINES[0] if opening.startswith(b"{") else _SERVER_SENT, body)
    return stream if stream and stream.events and (len(stream.events) > 1 or not opening.startswith(b"{")) else None


def _split_text(kind: str, text: str) -> Stream:
    if len(text) > MAX_JSON_WEIGHT // 4:
        jsontext.check_weight(text)
    lines = _LINE_END.split(text, _MAX_LINES)
    if len(lines) > _MAX_LINES:
        raise BadInput(f"past the limit of {_MAX_LINES:,} lines", "too-large")
    if kind == _SERVER_SENT:
        return _server_sent(lines)
    return _parsed([line for line in lines if line.strip()], cut_off=False, irregular=False)


def _server_sent(lines: list[str]) -> Stream:
    payloads: list[str] = []
    data: list[str] = []
    # Text outside any field is how Gemini reports an error in mid-stream.
    broken = False
    for line in lines:
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif not line and data:
            payloads.append("\n".join(data))
            data = []
        elif name.strip() not in _SSE_FIELDS or (name == "event" and value.strip() == "error"):
            broken = True
    payloads = [payload for payload in (*payloads, "\n".join(data)) if payload.strip()]
    # Clients drop a last event that lacks its blank line.
    open_ended = bool(lines[-1]) or any(line.startswith("data:") for line in takewhile(bool, reversed(lines[:-1])))
    if payloads[-1:] != ["[DONE]"]:
        # An event has begun, and its data never came.
        broken |= next(filter(None, reversed(lines)), "").startswith("event")
    return _parsed(payloads, cut_off=broken, irregular=open_ended and payloads[-1:] != ["[DONE]"])


def _parsed(payloads: list[str], *, cut_off: bool, irregular: bool) -> Stream:
    events, done = [], False
    for payload in payloads:
        irregular |= done
        if payload.strip() == "[DONE]":
            done = True
            continue
        try:
            events.append(Node(jsontext.parse_loosely(payload)))
        except BadInput as error:
            if error.code == "too-large":
                raise
            return Stream(events, cut_off=True)
    return Stream(events, done, cut_off, irregular)


def error_event(api: Api, content_type: str, error: bytes) -> bytes:
    """An error for a stream that has begun. Without one, SDKs take a stream that breaks off for a whole one.

    `error` is the JSON of `api.error`.
    """
    kind = media_type(content_type)
    if kind == eventstream.MEDIA_TYPE:
        return eventstream.exception(error)
    if api.stream_error:
        error = json.dumps(api.stream_error(Node(jsontext.parse(error))["message"].text)).encode()
    if kind == _SERVER_SENT:
        return api.error_event + b"data: " + error + b"\n\n"
    return error + b"\n" if kind in _LINES else b""


def check_items(events: Iterable[Node]) -> None:
    """Raise `BadInput` if these events of a stream, or this one plain body, are past a limit."""
    waiting: list[Any] = [event.value for event in events]
    count = len(waiting)
    while waiting and count <= MAX_ITEMS:
        value = waiting.pop()
        for name, item in value.items() if isinstance(value, dict) else ():
            if isinstance(item, dict) and name != "logprobs":
                waiting.append(item)
            elif isinstance(item, list) and name in _READ_LISTS:
                if len(item) > MAX_LIST:
                    raise BadInput(f"past the limit of {MAX_LIST:,} items in `{name}`", "too-large")
                count += len(item)
                waiting += item
    if count > MAX_ITEMS:
        raise BadInput(f"past the limit of {MAX_ITEMS:,} events, choices and parts", "too-large")
