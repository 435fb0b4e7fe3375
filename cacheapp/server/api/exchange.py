"""Reading a REST request and writing its answer."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import xxhash
from django.http import HttpRequest, HttpResponse
from ninja.security import HttpBearer

from cacheapp.core import jsontext, wire
from cacheapp.core.bounded import Bounded
from cacheapp.core.errors import AccessDenied, BadInput
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MIB
from cacheapp.core.reply import Entry
from cacheapp.server.services import tokens
from cacheapp.server.services.access import Actor
from cacheapp.server.services.ledger import ledger

NO_ENTRY = "The cache holds no usable entry under this key."

Rendered = tuple[bytes, list[tuple[str, str]]]


class ApiRequest(HttpRequest):
    auth: Actor


class BearerToken(HttpBearer):
    def __call__(self, request: HttpRequest) -> Actor:
        return bearer(request.META)

    def authenticate(self, request: HttpRequest, token: str) -> Actor:
        return tokens.authenticate(token)


def bearer(environ: Mapping[str, Any]) -> Actor:
    """Straight from the environment: `request.headers` would copy all of it."""
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() != "bearer":
        raise AccessDenied("Send a token as `Authorization: Bearer TOKEN`.", "unauthorized")
    actor = tokens.authenticate(token)
    ledger.token_used(actor)
    return actor


def read_body(environ: Mapping[str, Any]) -> bytes:
    """Not through Django, which reads no body that lacks a Content-Length, as a chunked one does."""
    declared = environ.get("CONTENT_LENGTH") or ""
    size = int(declared) if declared.isdecimal() else 0
    if size <= MAX_BYTES:
        chunked = not declared and environ.get("wsgi.input_terminated")
        body: bytes = environ["wsgi.input"].read(MAX_BYTES + 1 if chunked else size) if size or chunked else b""
        if len(body) <= MAX_BYTES:
            return body
    raise BadInput(f"The body is larger than {BYTES_LIMIT}.", "too-large")


def parsed(body: bytes) -> Any:
    """Whatever its Content-Type says: `curl -d` calls everything a form."""
    try:
        return jsontext.parse(body)
    except BadInput as error:
        raise BadInput(f"The body is {error}.", error.code) from None


def read_json(request: HttpRequest, *, if_empty: Any = None) -> Any:
    body = read_body(request.META)
    return if_empty if not body and if_empty is not None else parsed(body)


def read_fields(request: HttpRequest, known: Collection[str]) -> dict[str, Any]:
    """A body of options. One that is not known is refused, since a misspelt `dry_run` would remove entries."""
    body = read_json(request, if_empty={})
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object.")
    refuse_unknown(body, known)
    return body


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        advice = f"Use: {', '.join(known)}." if known else "This route takes its options in the JSON body."
        raise BadInput(f"{unknown[0]!r:.40} is not known here. {advice}")


def flag(fields: dict[str, Any], name: str) -> bool | None:
    value = fields.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise BadInput(f"`{name}` must be true or false, not {value!r:.40}.")


def answer(value: object, status: int = 200) -> HttpResponse:
    body = json.dumps(value, separators=(",", ":")).encode()
    return HttpResponse(body, content_type="application/json", status=status, headers={"Content-Length": len(body)})


def rendered(entry: Entry) -> Rendered:
    """An entry's JSON and its headers. The store gives the same object for as long as the file is the same."""
    held = _rendered.get(entry.key)
    if held and held[0] is entry:
        return held[1]
    body = json.dumps(wire.to_json(entry), separators=(",", ":")).encode()
    tag = f'"{xxhash.xxh3_128_hexdigest(body)}"'
    made = body, [("Content-Type", "application/json"), ("ETag", tag), ("Cache-Control", "private, no-cache")]
    if entry.reply.cached:
        _rendered.put(entry.key, (entry, made), 3 * len(body))
    return made


_rendered: Bounded[str, tuple[Entry, Rendered]] = Bounded(48 * MIB)
