"""Splits a streamed body into its events: server-sent events, or one JSON value a line."""

import re

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Api, Stream

# Not `str.splitlines`, which also splits at U+2028 and the like inside a reply's text.
_LINE_END = re.compile(r"\r\n|\n|\r")
_SSE_FIELDS = ("", "event", "id", "retry")
_MAX_LINES = 1_000_000


_SERVER_SENT, _LINES = "text/event-stream", "application/x-ndjson"


def is_stream(content_type: str) -> bool:
    return _media_type(content_type) in (_SERVER_SENT, _LINES)


def ends_an_event(content_type: str, tail: bytes) -> bool:
    return tail.endswith(b"\n" if _media_type(content_type) == _LINES else (b"\n\n", b"\r\n\r\n", b"\r\r"))


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def split(content_type: str, body: str) -> Stream | None:
    """None if the content type is not that of a stream."""
    if not is_stream(content_type):
        return None
    lines = _LINE_END.split(body.removeprefix("\ufeff"), _MAX_LINES)
    if len(lines) > _MAX_LINES:
        raise BadInput(f"past the limit of {_MAX_LINES:,} lines", "too-large")
    if _media_type(content_type) == _SERVER_SENT:
        return _server_sent(lines)
    return _parsed([line for line in lines if line.strip()], done=False, cut_off=False)


def _server_sent(lines: list[str]) -> Stream:
    payloads: list[str] = []
    data: list[str] = []
    # Text outside any field is how Gemini reports an error in mid-stream.
    stray = False
    for line in lines[:-1]:
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif not line and data:
            payloads.append("\n".join(data))
            data = []
        elif name not in _SSE_FIELDS:
            stray = True
    if [*data, *filter(None, lines[-1:])] in (["[DONE]"], ["data: [DONE]"]):
        payloads, data, lines = [*payloads, "[DONE]"], [], [""]
    payloads = [payload for payload in payloads if payload.strip()]
    done = payloads[-1:] == ["[DONE]"]
    return _parsed(payloads[:-1] if done else payloads, done=done, cut_off=stray or bool(data or lines[-1]))


def _parsed(payloads: list[str], *, done: bool, cut_off: bool) -> Stream:
    events = []
    for payload in payloads:
        try:
            events.append(Node(jsontext.parse(payload)))
        except BadInput:
            return Stream(events, cut_off=True)
    return Stream(events, done, cut_off)


def error_event(api: Api, content_type: str, error: bytes) -> bytes:
    """An error for a stream that has begun. Without one, SDKs take a stream that breaks off for a whole one."""
    if _media_type(content_type) == _SERVER_SENT:
        return api.error_event + b"data: " + error + b"\n\n"
    return error + b"\n" if _media_type(content_type) == _LINES else b""
