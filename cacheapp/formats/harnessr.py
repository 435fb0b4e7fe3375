"""A harnessr entry file: the R list that holds one reply."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from xxhash import xxh3_64_hexdigest

from cacheapp import providers
from cacheapp.core import jsontext, jsontypes
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontypes import LAST_MOMENT
from cacheapp.core.limits import MAX_INTEGER
from cacheapp.core.reply import (
    BILLED_COUNTS,
    NO_PARTS,
    Entry,
    KeptRequest,
    LazyParts,
    Parts,
    Raw,
    Reply,
    Usage,
    normal_finish_reason,
)
from cacheapp.formats import layout
from cacheapp.formats.interface import Claims, DecodedEntry, Format
from cacheapp.formats.rds import reader, shapes, writer
from cacheapp.formats.rds.unpack import unpack
from cacheapp.formats.rds.values import (
    CHARACTER,
    DOUBLE,
    INTEGER,
    LIST,
    LOGICAL,
    RAW,
    Value,
    Vector,
    named_list,
    scalar,
    strings,
)

_Fields = Mapping[Any, Any]
_NO_FIELDS: _Fields = {}
_BILLING = (*BILLED_COUNTS, "tier", "cost")


def decode(key: str, data: bytes, *, check_body: bool = True) -> DecodedEntry:
    """Read the file named for `key`. Raises `Unusable`. A failed call decodes, with `ok` false.

    Without `check_body`, the fields that were read from the HTTP body when it was stored are not read from it again.
    """
    value, contents, rest = shapes.read(data)
    result = _result(top := _fields(value))
    text = result.get("text")
    if type(text) is not str:
        text = "" if text is None else _odd_text(_field(data, "result", "text"))
    raw, raw_error, as_seen = None, None, top.get("as_seen") is True
    if top.get("raw") is not None:
        try:
            raw = _raw(_fields(top["raw"]))
        except BadInput as error:
            raw_error = str(error)
    stored = _summary(_fields(top.get("summary")), text, raw) if raw else _NO_FIELDS
    summary = _NO_FIELDS if check_body else stored
    reply = Reply(
        text=text,
        model=_string(result.get("model")),
        finish_reason=normal_finish_reason(_string(result.get("finish_reason"))),
        usage=_usage(_fields(result.get("usage")), summary),
        ok=summary["ok"] is True if summary else as_seen or result.get("ok") is True,
        status=_count(result.get("status")),
        served_model=_string(result.get("served_model")),
        response_id=_string(result.get("response_id")),
        fingerprint=_string(result.get("fingerprint")),
        raw=raw,
        parts=LazyParts(partial(_parts_of, raw)) if raw and summary.get("has_parts") else NO_PARTS,
        cached=True,
        is_read=bool(summary),
    )
    if raw and not summary:
        try:
            reply = providers.with_raw(reply)
        except BadInput as error:
            reply, raw_error = replace(reply, raw=None), str(error)
        hides_parts = not stored.get("has_parts") and reply.parts != NO_PARTS
        if stored and not raw_error and (hides_parts or (stored["ok"] is True and not reply.ok)):
            raw_error = "Its `summary` is not what `raw` says."
    prompt = top.get("prompt")
    if prompt is not None:
        prompt = _json_or_text(prompt) if type(prompt) is str else _plain(_field(data, "prompt"))
    facts = _moment(top.get("created")), prompt, _string(top.get("stored_by"))
    request = _request(_fields(top.get("request")))
    entry = Entry(key, reply, *facts, request=request, as_seen=as_seen, secret=_string(top.get("secret")))
    claims = Claims(_string(top.get("key")), text, raw_error)
    if not rest:
        return DecodedEntry(entry, contents, claims=claims)
    problem = "unreadable", f"The file goes on after the entry's end, for {len(rest):,} B. R reads only the entry."
    return DecodedEntry(entry, chain(contents, [rest.decode("utf-8", "replace")]), problems=[problem], claims=claims)


def encode(entry: Entry) -> bytes:
    """The file for an entry. Raises `BadInput` for what R could not read back."""
    reply, usage = entry.reply, entry.reply.usage
    optional = {"reasoning": usage.reasoning, "cached_input": usage.cached_input}
    result = {
        # A reader that does not know the mark, such as R, then takes the entry for a miss.
        "ok": scalar(LOGICAL, reply.ok and not entry.as_seen),
        "text": scalar(CHARACTER, reply.text),
        "error": None,
        "status": scalar(INTEGER, reply.status),
        "usage": named_list(
            {
                "input": scalar(INTEGER, usage.input),
                "output": scalar(INTEGER, usage.output),
                **{name: scalar(INTEGER, count) for name, count in optional.items() if count is not None},
                "provenance": scalar(CHARACTER, usage.provenance),
            }
        ),
        "model": scalar(CHARACTER, reply.model),
        "finish_reason": scalar(CHARACTER, reply.finish_reason),
        "retryable": scalar(LOGICAL, False),
        "cached": scalar(LOGICAL, False),
        "served_model": scalar(CHARACTER, reply.served_model),
        "response_id": scalar(CHARACTER, reply.response_id),
        "fingerprint": scalar(CHARACTER, reply.fingerprint),
        "attempts": scalar(INTEGER, 1),
    }
    created = math.nan if entry.created is None else entry.created
    top: dict[str, Value] = {
        "format": scalar(INTEGER, 1),
        "key": strings(entry.key),
        "created": scalar(DOUBLE, created, **{"class": strings("POSIXct", "POSIXt")}),
        "result": named_list(result, **{"class": strings("gr_result")}),
    }
    if raw := reply.raw:
        given = {"api": raw.api, "content_type": raw.content_type, "body": raw.body, "encoding": raw.encoding}
        texts: dict[str, Value] = {name: strings(text) for name, text in given.items() if text is not None}
        top["raw"] = named_list(texts | ({"headers": _named_strings(raw.headers)} if raw.headers else {}))
    if raw and reply.is_read:
        top["summary"] = named_list(
            {
                "checksum": strings(_checksum(reply.text, raw)),
                "ok": scalar(LOGICAL, reply.ok),
                "has_parts": scalar(LOGICAL, reply.parts != NO_PARTS),
                "billing": strings(_billing_text(usage)),
            }
        )
    if entry.prompt is not None:
        top["prompt"] = strings(jsontext.dump(entry.prompt))
    if request := entry.request:
        top["request"] = named_list(
            {
                "url": strings(request.url),
                "headers": _named_strings(request.headers),
                "body": strings(request.body),
                "draw": scalar(INTEGER, request.draw),
                "seconds": None if request.seconds is None else scalar(DOUBLE, request.seconds),
                "alias": scalar(CHARACTER, request.alias),
                **({"context": _named_strings(request.context)} if request.context else {}),
            }
        )
    if entry.as_seen:
        top["as_seen"] = scalar(LOGICAL, True)
    if entry.secret:
        top["secret"] = strings(entry.secret)
    if entry.stored_by is not None:
        top["stored_by"] = strings(entry.stored_by)
    return writer.write(named_list(top))


def _result(top: _Fields) -> _Fields:
    version, result = top.get("format"), top.get("result")
    if version is None or result is None:
        raise Unusable("It is R data, but not a list with `format` and `result`.", "wrong-shape")
    if type(version) is not int or version != 1:
        raise Unusable("Its `format` is not the integer 1.", "wrong-shape")
    if type(result) is not dict or "gr_result" not in result[shapes.CLASS]:
        raise Unusable("Its `result` is not a list of class gr_result.", "wrong-shape")
    return result


def _summary(summary: _Fields, text: str, raw: Raw) -> _Fields:
    """What the writer read from the body. It is empty for an older entry, and for one that was edited since."""
    is_current = "ok" in summary and summary.get("checksum") == _checksum(text, raw) and raw.api in providers.APIS
    return summary if is_current else _NO_FIELDS


def _checksum(text: str, raw: Raw) -> str:
    return f"{xxh3_64_hexdigest(text.encode(errors='replace'))}{xxh3_64_hexdigest(raw.body.encode(errors='replace'))}"


def _parts_of(raw: Raw) -> Parts:
    with suppress(BadInput):
        return providers.read(raw).parts
    return NO_PARTS


def _billing_text(usage: Usage) -> str:
    """As JSON, so that entries keep one shape whatever was billed."""
    return json.dumps({name: value for name in _BILLING if (value := getattr(usage, name)) is not None})


def _usage(usage: _Fields, summary: _Fields) -> Usage:
    count, provenance = usage.get, _string(usage.get("provenance"))
    counts = _count(count("input")), _count(count("output")), _count(count("reasoning")), _count(count("cached_input"))
    if type(text := summary.get("billing")) is str and text != "{}":
        with suppress(BadInput):
            billed = jsontypes.load(Usage, jsontext.parse(text))
            return Usage(*counts, provenance, **{name: getattr(billed, name) for name in _BILLING})
    return Usage(*counts, provenance)


def _fields(value: Any) -> _Fields:
    return value if type(value) is dict else _NO_FIELDS


def _field(data: bytes, *path: str) -> Value:
    """A field as R has it, for the rare one that is no scalar."""
    value = reader.read(data)
    for name in path:
        value = value and value.fields().get(name)
    return value


def _odd_text(value: Value) -> str:
    """Like NULL and NA, `character(0)` is blank."""
    if value and (len(value.items) > 1 or (value.items and value.items[0] is not None)):
        raise Unusable("Its `text` is not one string.", "wrong-shape")
    return ""


def _string(value: Any) -> str | None:
    return value if type(value) is str else None


def _count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value <= MAX_INTEGER else None


def _moment(value: Any) -> float | None:
    """A date past the year 9999 reads as that year, so that it still shows as in the future."""
    if isinstance(value, Vector) and value.kind in (INTEGER, DOUBLE) and len(value.items) == 1:
        days = value.items[0]
        value = days and days * 24 * 60 * 60
    return float(min(value, LAST_MOMENT)) if type(value) in (int, float) and value >= 0 else None


def _raw(fields: _Fields) -> Raw:
    api, body = _string(fields.get("api")), _string(fields.get("body"))
    if api is None or body is None:
        raise BadInput("`raw` needs `api` and `body`, both strings.")
    content_type = _string(fields.get("content_type")) or "application/json"
    return Raw(api, content_type, body, _string(fields.get("encoding")), _pairs(fields.get("headers")))


def _request(fields: _Fields) -> KeptRequest | None:
    url, body = _string(fields.get("url")), _string(fields.get("body"))
    if url is None or body is None:
        return None
    headers, context = (_pairs(fields.get(name)) for name in ("headers", "context"))
    draw, seconds = _count(fields.get("draw")) or 0, _moment(fields.get("seconds"))
    return KeptRequest(url, body, headers, draw, seconds, _string(fields.get("alias")), context)


def _pairs(value: Value) -> tuple[tuple[str, str], ...]:
    return tuple((name or "", _string(each) or "") for name, each in _fields(value).items() if name != shapes.CLASS)


def _named_strings(pairs: tuple[tuple[str, str], ...]) -> Value:
    return named_list({name: strings(value) for name, value in pairs})


def _json_or_text(text: str) -> Any:
    """We write a prompt as JSON text. From R it may also be a bare string or a list of messages."""
    try:
        return jsontext.parse(text)
    except BadInput:
        return text


def _plain(value: Value) -> Any:
    if value is None or value.kind == RAW:
        return None
    if value.kind != LIST:
        return value.items[0] if value.kind == CHARACTER and len(value.items) == 1 else None
    if "names" in value.attributes:
        return {name or "": _plain(item) for name, item in value.fields().items()}
    return [_plain(item) for item in value.items]


FORMAT = Format(
    "harnessr",
    "harnessr",
    recognise=layout.is_cache,
    open=None,
    decode=lambda stored: decode(stored.key, stored.data or b""),
    usual_places=lambda: map(layout.usual_location, ("harnessr", "readgpt")),
    owns=lambda root, name: layout.is_shard(name),
    unpack=lambda data: unpack(data)[0],
)
