"""An entry as the flat JSON object that REST and JSON Lines carry."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from cacheapp.core import conversation, jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import Amount, about, convert, iso_time, parse_time
from cacheapp.core.limits import MAX_INTEGER
from cacheapp.core.reply import Entry, KeptRequest, Raw, Reply, Usage

# R writes whole numbers as doubles, so 12.0 is as good as 12.
Tokens = Annotated[float, Meta(ge=0, le=MAX_INTEGER, multiple_of=1, extra_json_schema={"type": "integer"})] | None
Pairs = dict[str, str] | None


class UsageJson(Struct):
    input: Tokens = None
    output: Tokens = None
    reasoning: Tokens = None
    cached_input: Tokens = None
    provenance: str | None = None


class RawJson(Struct, kw_only=True):
    """The provider's HTTP body."""

    api: str
    content_type: str | None = None
    body: str
    encoding: Annotated[str | UnsetType | None, about("base64, for a body that is not text.")] = UNSET
    headers: Annotated[Pairs | UnsetType, about("The few that programs read, such as token counts.")] = UNSET


class RequestJson(Struct):
    """The request that a reply answered."""

    url: str
    body: dict[str, Any]
    headers: Annotated[Pairs, about("Only those that the key covers.")] = None
    draw: Tokens = 0
    seconds: Annotated[Amount | None, about("How long the call took.")] = None
    alias: str | None = None
    context: Annotated[Pairs | UnsetType, about("What else its key covers: scope, weights, history, media.")] = UNSET


class NewEntry(Struct):
    """An entry to store."""

    created: Annotated[str | None, about("ISO 8601. By default, now.")] = None
    ok: bool | None = True
    text: Annotated[str | None, about("Needed, unless there is `raw`.")] = None
    model: str | None = None
    finish_reason: str | None = None
    usage: UsageJson | None = None
    status: Tokens = None
    served_model: str | None = None
    response_id: str | None = None
    fingerprint: str | None = None
    raw: RawJson | None = None
    prompt: Annotated[Any, about("Kept only if the cache keeps prompts, as is `request`.")] = None
    stored_by: Annotated[str | None, about("A server sets this to the name of the token.")] = None
    request: RequestJson | UnsetType | None = UNSET
    as_seen: Annotated[bool | UnsetType | None, about("Kept by a run against the usual rules, for runs only.")] = UNSET
    secret: Annotated[str | UnsetType | None, about("Says which secret the reply repeats.")] = UNSET


class StoredEntry(NewEntry, kw_only=True):
    """An entry that a cache holds. Only other tools' entries have the last four fields."""

    key: str
    legacy: bool
    tool_calls: list[dict[str, str]] | UnsetType = UNSET
    further_choices: list[str] | UnsetType = UNSET
    embeddings: dict[str, Any] | UnsetType = UNSET
    expires: str | UnsetType = UNSET


def to_json(entry: Entry) -> dict[str, Any]:
    """For people and other tools, so `prompt` also has the messages of a kept request."""
    request = _request_json(entry.request, entry.request.fields()) if entry.request else UNSET
    made = _stored(entry, request)
    made.prompt = conversation.prompt(request.body) if request and entry.prompt is None else entry.prompt
    return {"key": entry.key, "legacy": entry.legacy, **msgspec.to_builtins(made, builtin_types=[bytes, bytearray])}


def encode(entry: Entry) -> bytes:
    """For a look-up or a write. A kept request goes as the text that it is, and only once."""
    with suppress(msgspec.MsgspecError, UnicodeEncodeError, RecursionError):
        if not entry.request:
            return msgspec.json.encode(_stored(entry, UNSET))
        if entry.request.body.startswith("{"):
            return msgspec.json.encode(_stored(entry, _request_json(entry.request, _as_it_is(entry.request.body))))
    return json.dumps(to_json(entry)).encode()


def from_json(key: str, body: object, *, cached: bool = False) -> Entry:
    """The entry that `body` describes. Unknown fields are ignored; a wrong type is `BadInput`."""
    if not isinstance(body, dict):
        raise BadInput("An entry must be a JSON object.")
    given = convert(body, NewEntry)
    ok, counts, raw, prompt = given.ok is not False, given.usage or UsageJson(), given.raw, given.prompt
    if given.text is None and raw is None and ok:
        raise BadInput("An entry needs `text`, a string.")
    tokens = _whole(counts.input), _whole(counts.output), _whole(counts.reasoning), _whole(counts.cached_input)
    reply = Reply(
        text=given.text or "",
        model=given.model,
        finish_reason=given.finish_reason,
        usage=Usage(*tokens, counts.provenance),
        ok=ok,
        status=_whole(given.status),
        served_model=given.served_model,
        response_id=given.response_id,
        fingerprint=given.fingerprint,
        raw=_raw(raw) if raw else None,
        cached=cached,
    )
    return Entry(
        key,
        reply,
        created=None if given.created is None else parse_time(given.created),
        prompt=None if given.request and prompt == conversation.prompt(given.request.body) else prompt,
        stored_by=given.stored_by,
        request=_kept(given.request) if given.request else None,
        as_seen=bool(given.as_seen),
        secret=given.secret or None,
    )


def checked(entry: Entry) -> Entry:
    """A program's entry, with only what every kind of store can hold. A field of the wrong type is `BadInput`."""
    try:
        return from_json(entry.key, to_json(entry))
    except TypeError as error:
        raise BadInput(f"The reply cannot be stored: {error}.") from None


def request_to_json(request: KeptRequest) -> dict[str, Any]:
    return dict(msgspec.to_builtins(_request_json(request, request.fields())))


def request_from_json(body: Mapping[str, Any] | None) -> KeptRequest | None:
    return None if body is None else _kept(convert(body, RequestJson))


def _stored(entry: Entry, request: RequestJson | UnsetType) -> StoredEntry:
    reply, usage, raw = entry.reply, entry.reply.usage, entry.reply.raw
    made = StoredEntry(
        key=entry.key,
        legacy=entry.legacy,
        created=iso_time(entry.created),
        ok=reply.ok,
        text=reply.text,
        model=reply.model,
        finish_reason=reply.finish_reason,
        usage=UsageJson(usage.input, usage.output, usage.reasoning, usage.cached_input, usage.provenance),
        status=reply.status,
        served_model=reply.served_model,
        response_id=reply.response_id,
        fingerprint=reply.fingerprint,
        prompt=entry.prompt,
        stored_by=entry.stored_by,
        request=request,
        as_seen=entry.as_seen or UNSET,
        secret=entry.secret or UNSET,
    )
    if raw:
        made.raw = RawJson(api=raw.api, content_type=raw.content_type, body=raw.body)
        made.raw.encoding, made.raw.headers = raw.encoding or UNSET, dict(raw.headers) or UNSET
        return made
    # Ours have all this in `raw`, and never expire.
    parts = reply.parts
    made.tool_calls = [{"name": call.name, "arguments": call.arguments} for call in parts.tool_calls] or UNSET
    made.further_choices, made.expires = list(parts.further_choices) or UNSET, iso_time(entry.expires) or UNSET
    if parts.embedding_sizes:
        made.embeddings = {"sizes": list(parts.embedding_sizes), "summary": parts.embedding_summary}
    return made


def _request_json(request: KeptRequest, body: Any) -> RequestJson:
    facts = request.draw, request.seconds, request.alias, dict(request.context) or UNSET
    return RequestJson(request.url, body, dict(request.headers), *facts)


def _raw(given: RawJson) -> Raw:
    content_type = given.content_type or "application/json"
    return Raw(given.api, content_type, given.body, given.encoding or None, _pairs(given.headers))


def _kept(given: RequestJson) -> KeptRequest:
    facts = _whole(given.draw) or 0, given.seconds, given.alias, _pairs(given.context)
    return KeptRequest(given.url, jsontext.dump(given.body), _pairs(given.headers), *facts)


def _pairs(named: Pairs | UnsetType) -> tuple[tuple[str, str], ...]:
    return tuple(named.items()) if named else ()


def _whole(count: float | None) -> int | None:
    return None if count is None else int(count)


_as_it_is = msgspec.json.Decoder(msgspec.Raw).decode
"""Checks that a text is JSON, and builds nothing from it."""
