"""An entry as the flat JSON object that REST and JSON Lines carry."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, TypeVar

from cacheapp.core import jsontext, prompts
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_INTEGER
from cacheapp.core.reply import Entry, KeptRequest, Raw, Reply, Usage

T = TypeVar("T")


LAST_MOMENT = 253_402_214_400.0
"""The last day of the year 9999, in Unix seconds. Dates run from 1970 to here."""

_TEXT_FIELDS = ("model", "finish_reason", "served_model", "response_id", "fingerprint")
_COUNT_FIELDS = ("input", "output", "reasoning", "cached_input")
_KINDS: dict[str, type] = {"raw": dict, "request": dict, "ok": bool, "as_seen": bool} | dict.fromkeys(
    ("text", "created", "stored_by", "secret", *_TEXT_FIELDS), str
)
_KIND_NAMES = {str: "a string", bool: "true or false", dict: "an object"}


def iso_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def parse_time(text: str) -> float:
    """Unix seconds for an ISO 8601 time, which is in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(text)
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{text!r:.60} is not an ISO 8601 time such as 2026-01-31T09:00:00Z.") from None
    if not 0 <= seconds <= LAST_MOMENT:
        raise BadInput(f"{text!r:.60} is not between the years 1970 and 9999.")
    return seconds


def to_json(entry: Entry) -> dict[str, Any]:
    reply, usage, raw = entry.reply, entry.reply.usage, entry.reply.raw
    return {
        "key": entry.key,
        "legacy": entry.legacy,
        "created": iso_time(entry.created),
        "ok": reply.ok,
        "text": reply.text,
        "model": reply.model,
        "finish_reason": reply.finish_reason,
        "usage": {
            "input": usage.input,
            "output": usage.output,
            "reasoning": usage.reasoning,
            "cached_input": usage.cached_input,
            "provenance": usage.provenance,
        },
        "status": reply.status,
        "served_model": reply.served_model,
        "response_id": reply.response_id,
        "fingerprint": reply.fingerprint,
        "raw": raw and {**raw_fields(raw), **({"headers": dict(raw.headers)} if raw.headers else {})},
        "prompt": entry.question(),
        "stored_by": entry.stored_by,
        **({"request": request_to_json(entry.request)} if entry.request else {}),
        **({"as_seen": True} if entry.as_seen else {}),
        **({"secret": entry.secret} if entry.secret else {}),
        **({} if raw else _without_raw(entry)),
    }


def raw_fields(raw: Raw) -> dict[str, str]:
    """The text fields of a stored `raw`. `encoding` is among them only when it is set."""
    fields = {"api": raw.api, "content_type": raw.content_type, "body": raw.body}
    return fields if raw.encoding is None else {**fields, "encoding": raw.encoding}


def _without_raw(entry: Entry) -> dict[str, Any]:
    """What another tool's entry holds beside its text. Ours have that in `raw`, and never expire."""
    parts = entry.reply.parts
    embeddings = parts.embedding_sizes and {"sizes": list(parts.embedding_sizes), "summary": parts.embedding_summary}
    found = {
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in parts.tool_calls],
        "further_choices": list(parts.further_choices),
        "embeddings": embeddings,
        "expires": iso_time(entry.expires),
    }
    return {name: value for name, value in found.items() if value}


def from_json(key: str, body: object, *, cached: bool = False) -> Entry:
    """The entry that `body` describes. Unknown fields are ignored; a wrong type is `BadInput`."""
    if not isinstance(body, dict):
        raise BadInput("An entry must be a JSON object.")
    usage = _field(body, "usage", dict) or {}
    for name, kind in _KINDS.items():
        _field(body, name, kind)
    usage = {name: whole_number(usage, name) for name in _COUNT_FIELDS} | {
        "provenance": _field(usage, "provenance", str)
    }
    return build_entry(key, {**body, "usage": usage, "status": whole_number(body, "status")}, cached=cached)


def build_entry(key: str, body: Mapping[str, Any], *, cached: bool = False) -> Entry:
    """The entry for a body whose types have been checked, by `from_json` or by REST's schema."""
    text, raw, created = body.get("text"), _raw(body.get("raw")), body.get("created")
    ok = body.get("ok") is not False
    if text is None and raw is None and ok:
        raise BadInput("An entry needs `text`, a string.")
    labels: dict[str, Any] = {name: body.get(name) for name in (*_TEXT_FIELDS, "status")}
    reply = Reply(text or "", usage=Usage.from_mapping(body["usage"] or {}), ok=ok, raw=raw, cached=cached, **labels)
    request, prompt = request_from_json(body.get("request")), body.get("prompt")
    if request and prompt == prompts.prompt(body["request"]["body"]):
        prompt = None
    moment = None if created is None else parse_time(created)
    marks: dict[str, Any] = {"as_seen": bool(body.get("as_seen")), "secret": body.get("secret")}
    return Entry(key, reply, moment, prompt, body.get("stored_by"), request=request, **marks)


def request_to_json(request: KeptRequest) -> dict[str, Any]:
    made = {**asdict(request), "body": request.fields(), "headers": dict(request.headers)}
    del made["context"]
    return made | ({"context": dict(request.context)} if request.context else {})


def request_from_json(body: Mapping[str, Any] | None) -> KeptRequest | None:
    if body is None:
        return None
    url, fields = _field(body, "url", str), _field(body, "body", dict)
    if url is None or fields is None:
        raise BadInput("`request` needs `url`, a string, and `body`, an object.")
    named = (_field(body, name, dict) or {} for name in ("headers", "context"))
    headers, context = (tuple((name, _field(pairs, name, str) or "") for name in pairs) for pairs in named)
    draw, alias = whole_number(body, "draw") or 0, _field(body, "alias", str)
    return KeptRequest(url, jsontext.dump(fields), headers, draw, amount(body, "seconds"), alias, context)


def amount(body: Mapping[str, Any], name: str) -> float | None:
    """Read a duration, a time or a price from a field."""
    value = body.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= LAST_MOMENT:
        raise BadInput(f"`{name}` must be a number that is not negative, not {value!r:.40}.")
    return float(value)


def whole_number(body: Mapping[str, Any], name: str, most: int = MAX_INTEGER) -> int | None:
    """Read a count from a field. R writes whole numbers as doubles, so 12.0 is as good as 12."""
    value = body.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most or value % 1:
        raise BadInput(f"`{name}` must be a whole number from 0 to {most:,}, not {value!r:.40}.")
    return int(value)


def _field(body: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    value = body.get(name)
    if value is None or isinstance(value, kind):
        return value
    raise BadInput(f"`{name}` must be {_KIND_NAMES[kind]}, not {value!r:.40}.")


def _raw(body: Mapping[str, Any] | None) -> Raw | None:
    if body is None:
        return None
    api, text = _field(body, "api", str), _field(body, "body", str)
    if api is None or text is None:
        raise BadInput("`raw` needs `api` and `body`, both strings.")
    given = _field(body, "headers", dict) or {}
    headers = tuple((name, _field(given, name, str) or "") for name in given)
    content_type = _field(body, "content_type", str) or "application/json"
    return Raw(api, content_type, text, _field(body, "encoding", str), headers)
