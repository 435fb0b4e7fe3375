"""The plain look-up and the plain write, answered before Django: its request handling would be most of their cost.

The routes in `entries` take every request that is at all unusual, and call the same two functions.
"""

import json
import re
from typing import Any
from wsgiref.types import WSGIEnvironment

import pydantic_core
import xxhash
from django.db import DatabaseError

from cacheapp.core import keys, wire
from cacheapp.core.bounded import BoundedMemo, SecondAsk, large_body_lock
from cacheapp.core.errors import CacheappError, CacheMiss
from cacheapp.core.limits import MIB
from cacheapp.core.lookup import DAMAGED
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import Blanker
from cacheapp.providers.credentials import with_blanked_prompt
from cacheapp.server import middleware, problems
from cacheapp.server.api import base, schemas
from cacheapp.server.auth.access import WRITE, Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.details import read_details
from cacheapp.server.middleware import Plain
from cacheapp.server.models import RegisteredCache
from cacheapp.system.event_loop import refuse_to_wait

_PATH = re.compile(r"/api/v1/caches/([\w.@-]+)/entries/([0-9a-f]{64})", re.ASCII).fullmatch
_QUERY = re.compile("(?:legacy_key=([0-9a-f]{16})(?:&|$))?(expect=json(?:&|$))?(as_seen=true)?").fullmatch
_NO_STORE = ("Cache-Control", "no-store")
_MISS = problems.problem("miss", base.NO_ENTRY).content, [("Content-Type", problems.CONTENT_TYPE), _NO_STORE]


def answer(environ: WSGIEnvironment) -> Plain | None:
    """Answer a plain GET or PUT of an entry. None leaves the request to Django."""
    method = environ["REQUEST_METHOD"]
    path, query = _PATH(environ["PATH_INFO"]), _QUERY(environ.get("QUERY_STRING", ""))
    if not (path and query and method in ("GET", "PUT")) or "HTTP_IF_NONE_MATCH" in environ:
        return None
    name, key, legacy_key = path[1], path[2], query[1]
    expect_json, as_seen = bool(query[2]), bool(query[3])
    try:
        actor = base.bearer(environ)
        if method == "GET":
            cache = registry.recent(actor, name)
            status, entry = 200, look_up(actor, cache, key, legacy_key, expect_json=expect_json, as_seen=as_seen)
        else:
            refuse_to_wait()
            cache = registry.recent(actor, name, WRITE)
            cache.store.require("write")
            with large_body_lock(len(body := middleware.read_body(environ))):
                sent = problems.validated(schemas.EntryIn, base.parse_body(body))
                status, entry = put(actor, cache, sent.to_entry(key), expect_json=expect_json, as_seen=as_seen)
    except (CacheappError, DatabaseError) as error:
        problem = problems.from_error(error)
        return problem.status_code, [*problem.items(), _NO_STORE], problem.content
    body, headers = _MISS if entry is None else rendered(entry)
    return 404 if entry is None else status, headers, body


def look_up(
    actor: Actor,
    cache: RegisteredCache,
    key: str,
    legacy_key: str | None,
    *,
    expect_json: bool,
    as_seen: bool,
    count: bool = True,
) -> Entry | None:
    """Look up an entry. If the cache cannot be read, that is counted as a miss and then raised."""
    if not cache.store.can.look_up:
        refuse_to_wait()
        # Another tool's entry saves no model call, so it is shown and not counted.
        registry.require_trusted(cache)
        return next((details.entry for details in read_details(cache, [keys.listed_key(key)])), None)
    store = registry.counted_store(actor, cache, as_seen)
    event = (store.look_up if count else store.peek)(key, legacy_key, expect_json=expect_json)
    if event.error:
        raise event.error
    if event.reason == "damaged":
        raise CacheMiss(DAMAGED)
    return event.entry


def put(
    actor: Actor, cache: RegisteredCache, entry: Entry, *, replace: bool = False, expect_json: bool, as_seen: bool
) -> tuple[int, Entry]:
    """Store an entry. Returns the status, and the entry that the cache now holds."""
    if entry.has_prompt and cache.keep_prompts:
        entry = with_blanked_prompt(entry, Blanker())
    event = registry.counted_store(actor, cache, as_seen or entry.as_seen).put(
        entry, overwrite=replace, expect_json=expect_json
    )
    if event.error:
        raise event.error
    assert event.entry is not None
    return 201 if event.wrote and not replace else 200, event.entry


Rendered = tuple[bytes, list[tuple[str, str]]]


def rendered(entry: Entry) -> Rendered:
    """An entry's JSON and its headers. The store gives the same object for as long as the file is the same."""
    held = _rendered.get(entry.key)
    if held and held[0] is entry:
        return held[1]
    body = _dump(wire.to_json(entry))
    tag = f'"{xxhash.xxh3_128_hexdigest(body)}"'
    made = body, [("Content-Type", "application/json"), ("ETag", tag), ("Cache-Control", "private, no-cache")]
    if entry.reply.cached and _asked.again(entry.key):
        _rendered.put(entry.key, (entry, made), 3 * len(body))
    return made


_rendered: BoundedMemo[str, tuple[Entry, Rendered]] = BoundedMemo(48 * MIB)


_asked = SecondAsk()


def _dump(fields: dict[str, Any]) -> bytes:
    """pydantic's writer is several times faster, and refuses only half of a surrogate pair in a prompt."""
    try:
        return pydantic_core.to_json(fields)
    except pydantic_core.PydanticSerializationError:
        return json.dumps(fields).encode()
