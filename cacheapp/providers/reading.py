"""Reads a provider's body: what it says, whether it is whole, and whether the provider finished it."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cacheapp.core import jsontext, secrets, storing
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES
from cacheapp.core.reply import Entry, Raw, Reply, Usage
from cacheapp.providers import anthropic, base, chat, companions, eventstream, gemini, reply_headers, streams
from cacheapp.providers.base import Api, End, Stream
from cacheapp.providers.routes import APIS

_GO_WITH_A_CALL = ("object", "job-state", "job-results")
_HAS_A_PROMPT = re.compile(rb'"instructions": ?(?:"[^"]|\[\s*\{)|"role": ?"(?:user|system|developer)"').search
_TELLING_FIELDS = {
    "choices": "chat",
    "output": "responses",
    "data": "embeddings",
    "content": "anthropic",
    "candidates": "gemini",
}
# No release has stored the replies on these routes as another API's.
_STEADY_ROUTES = ("chat", "responses", "anthropic", "gemini", "ollama", "embeddings")
_ANY_FINISH = {
    **anthropic.FINISH,
    **chat.FINISH,
    **gemini.FINISH,
    "tool_call": base.TOOL_CALLS,
    "model_length": base.LENGTH,
    "max_output_tokens": base.LENGTH,
    "incomplete": base.LENGTH,
    "completed": base.STOP,
    "failed": base.ERROR,
}


class _Parsed(NamedTuple):
    reply: Reply
    finished: bool


def read(raw: Raw) -> Reply:
    """The reply in a plain or streamed body. One that is not known to be whole has `ok` false."""
    reply = _read(raw).reply
    if raw.headers and reply.usage.total is None:
        return replace(reply, usage=reply_headers.usage(raw.headers))
    return reply


def is_finished(raw: Raw) -> bool:
    """Whether the provider finished this reply, be it capped, refused, blank or of a shape that we do not know.

    An error, a body or stream that breaks off, and a job that still runs are not finished. `read` takes any that is.
    Some streams end only with the connection, so ask once it has closed cleanly or the API's end marker has come.
    """
    try:
        return _read(raw).finished
    except BadInput:
        return False


def may_keep_as_seen(reply: Reply) -> bool:
    """Whether a run keeps this reply even if the usual rules would not."""
    return is_finished(reply.raw) and (reply.status or 0) < 400 if reply.raw else storing.was_answered(reply)


def is_mislabelled(raw: Raw, asked: Api) -> bool:
    """Whether a body is marked as another API's than its request's. One body can say different things to the two."""
    return asked.name in _STEADY_ROUTES and raw.api not in (
        asked.name,
        companions.REDIRECT.name,
        companions.OBJECT.name,
    )


def _read(raw: Raw) -> _Parsed:
    api = APIS.get(raw.api)
    if api is None:
        raise BadInput(f"`raw` names the API {raw.api!r:.40}; the known ones are {', '.join(APIS)}.")
    if len(raw.body) > MAX_BYTES:
        raise BadInput(f"The body in `raw` is larger than {BYTES_LIMIT}.", "too-large")
    data = raw.content
    try:
        return _read_body(api, streams.media_type(raw.content_type), data)
    except BadInput as error:
        raise BadInput(f"The body in `raw` is {error}.", error.code) from None


def _read_body(api: Api, media_type: str, data: bytes) -> _Parsed:
    if api.read_whole:
        return _Parsed(api.read_whole(media_type, data), True)
    if (stream := streams.split(media_type, data)) is not None:
        if stream.cut_off and not stream.events:
            # A server that cannot stream may send a plain body under a stream's content type.
            with suppress(BadInput):
                return _unproven(_read_json(api, _parse(data)))
        return _read_stream(api, stream)
    try:
        body = _parse(data)
    except BadInput as error:
        if error.code == "too-large" and ("json" in media_type or data.lstrip()[:2] in (b'{"', b"{\n")):
            raise
        if reading := _read_other(api, media_type, data):
            return reading
        raise
    if not isinstance(body.value, dict) and (reply := api.read_bytes(media_type, data)):
        return _Parsed(reply, True)
    return _read_json(api, body)


def _parse(data: bytes) -> Node:
    return Node(jsontext.parse_loosely(data))


def _read_json(api: Api, body: Node) -> _Parsed:
    if isinstance(body.value, list) and api.fold and not api.sends_lists:
        return _read_stream(api, Stream(list(body)), closed=True)
    streams.check_items([body if body.mapping else Node({"results": body.value})])
    reply, failed = api.read(body), base.is_error(body) or base.is_error(base.first(body))
    if failed:
        reply = replace(reply, ok=False, finish_reason=base.ERROR)
    return _Parsed(reply, not failed and not api.is_unfinished(body))


def _read_stream(api: Api, stream: Stream, *, closed: bool = False) -> _Parsed:
    """Reads a stream. `closed` is for a JSON array of events, whose last bracket shows that none is missing."""
    if api.fold is None:
        raise BadInput(f"a stream, which the {api.name} API never sends")
    streams.check_items(stream.events)
    folded, end = api.fold(stream)
    body = Node(folded)
    broken = stream.cut_off or any(map(base.is_error, (*stream.events, body)))
    reading = _Parsed(api.read(body), (closed or end is not End.MISSING) and not broken and not api.is_unfinished(body))
    return reading if end is End.PROPER and not broken and not stream.irregular else _unproven(reading)


def _read_other(api: Api, media_type: str, data: bytes) -> _Parsed | None:
    """Reads a body that does not parse as JSON. None if it should have."""
    if api.fold and (stream := streams.split_unlabelled(data)):
        return _unproven(_read_stream(api, stream))
    if reply := api.read_bytes(media_type, data):
        return _Parsed(reply, True)
    text = data.decode(errors="replace")
    if "\ufffd" in text:
        # Servers of open models can cut a character in two at the token cap.
        with suppress(BadInput):
            return _unproven(_read_json(api, Node(jsontext.parse_loosely(text))))
    # A web page is some gateway's error or sign-in form.
    if "json" in media_type or "html" in media_type or text.lstrip()[:1] in ("", "{", "["):
        return None
    if "\0" in text or "\ufffd" in text:
        return _unproven(_Parsed(base.media_reply(media_type, data), True))
    return _Parsed(Reply(text, ok=False), True)


def _unproven(reading: _Parsed) -> _Parsed:
    """The same reading, marked as not known to be whole."""
    return _Parsed(replace(reading.reply, ok=False), reading.finished)


def plain_body(raw: Raw) -> Node:
    """A reply's JSON. For a stream, it is what a plain reply would have been."""
    stream, fold = streams.split(raw.content_type, raw.content), APIS[raw.api].fold
    with suppress(BadInput):
        return Node(fold(stream)[0]) if stream and fold else _parse(raw.content)
    return Node(None)


def body_text(raw: Raw) -> str:
    """A body as text to search: a binary stream gives its events as JSON, and an image or audio gives nothing."""
    if raw.encoding is None:
        return raw.body
    try:
        data = raw.content
        if streams.media_type(raw.content_type) == eventstream.MEDIA_TYPE:
            stream = streams.split(raw.content_type, data)
            return jsontext.dump([event.value for event in stream.events] if stream else [])
    except BadInput:
        return ""
    text = data.decode(errors="replace")
    # About half of random bytes are not UTF-8, and text has at most a few that are not.
    return text if text.count("\ufffd") <= 2 + len(text) // 100 else ""


def whole_text(reply: Reply) -> str:
    """All that a reader of a reply gets. A stream may spell a word in pieces, and JSON with escapes."""
    parts, body = reply.parts, body_text(reply.raw) if reply.raw else ""
    escaped = (body, reply.text, *(call.arguments for call in parts.tool_calls))
    return "\n".join([*map(jsontext.unescape, escaped), *parts.further_choices, parts.reasoning, parts.refusal])


def gives_signed_urls(reply: Reply) -> bool:
    """Whether its provider hands over what it made by a link that soon expires. That is no secret of the user's."""
    raw = reply.raw
    return bool(raw and raw.api in ("images", *_GO_WITH_A_CALL) and not companions.link_to_upload(raw))


def repeats_prompt(reply: Reply) -> bool:
    """Whether a reply holds its request's instructions, as those of the Responses API do, or lists the user's turns."""
    if not (raw := reply.raw):
        return False
    if raw.api in _GO_WITH_A_CALL:
        return bool(_HAS_A_PROMPT(raw.content))
    return '"instructions"' in raw.body and bool(plain_body(raw)["instructions"])


def secret_in(entry: Entry) -> str | None:
    """Says what secret an entry's reply holds. Since a reply is never altered, such a one must not leave its cache."""
    is_exempt = gives_signed_urls(entry.reply)
    found = (each.name for each in secrets.find(whole_text(entry.reply)))
    return entry.secret or next((name for name in found if not (is_exempt and name == secrets.SIGNED_URL)), None)


def read_unlabelled(body: Node) -> Reply | None:
    """The reply in a plain body that another tool stored without saying which API it is from."""
    api = next((name for field, name in _TELLING_FIELDS.items() if isinstance(body[field].value, list)), None)
    if api is None and isinstance(body["done"].value, bool):
        api = "ollama"
    if api is None and (body["error"] or body["promptFeedback"]):
        api = "gemini" if body["promptFeedback"] else "chat"
    return APIS[api].read(body) if api else None


def finish_reason(reported: Node) -> str | None:
    """Our word for a finish value of any API, as tools pass them on or respell them."""
    return base.finish(reported, _ANY_FINISH)


def with_raw(reply: Reply) -> Reply:
    """`reply` as its `raw` tells it, because what is replayed must be what is shown."""
    if reply.raw is None or reply.is_read:
        return reply
    told = read(reply.raw)
    return replace(
        reply,
        text=told.text,
        parts=told.parts,
        ok=reply.ok and told.ok,
        finish_reason=told.finish_reason or reply.finish_reason,
        usage=told.usage if reply.usage.total is None or _is_read_from(reply.usage, told.usage) else reply.usage,
        model=reply.model or told.model,
        served_model=reply.served_model or told.model,
        response_id=reply.response_id or told.response_id,
        fingerprint=reply.fingerprint or told.fingerprint,
        is_read=True,
    )


def _is_read_from(stored: Usage, told: Usage) -> bool:
    """Whether stored counts came from the body, which says more. Those of xAI were once stored without reasoning."""
    outputs = (told.output, (told.output or 0) - (told.reasoning or 0))
    return stored.provenance == told.provenance and stored.input == told.input and stored.output in outputs
