"""The plain look-up and the plain write, answered before Django: its request handling would be most of their cost.

The routes in `entries` take every request that is at all unusual, and call the same two functions.
"""

import asyncio
import re
from functools import partial

import xxhash
from django.db import DatabaseError

from cacheapp import providers
from cacheapp.core import keys, wire
from cacheapp.core.bounded import large_body_lock
from cacheapp.core.errors import CacheappError, CacheMiss
from cacheapp.core.lookup import DAMAGED, CacheEvent
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import Blanker
from cacheapp.providers import hosts
from cacheapp.providers.credentials import with_blanked_prompt
from cacheapp.server import problems
from cacheapp.server.api import base
from cacheapp.server.auth.access import READ, WRITE, Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.details import read_details
from cacheapp.server.http_call import HttpCall
from cacheapp.server.models import RegisteredCache
from cacheapp.stores.counted import CountedStore
from cacheapp.system.event_loop import here_or_on_thread, refuse_to_wait

_PATH = re.compile(r"/api/v1/caches/([\w.@-]+)/entries/([0-9a-f]{64})", re.ASCII).fullmatch
_QUERY = re.compile("(?:legacy_key=([0-9a-f]{16})(?:&|$))?(expect=json(?:&|$))?(as_seen=true)?").fullmatch
_NO_STORE = ("cache-control", "no-store")
_MISS = problems.problem("miss", base.NO_ENTRY).content


async def serve(call: HttpCall) -> bool:
    """Answer a plain GET or PUT of an entry. Returns false for any other request, which is left to Django."""
    path, query = _PATH(call.path), _QUERY(call.query)
    if not (path and query and call.method in ("GET", "PUT")) or "if-none-match" in call.headers:
        return False
    name, key, legacy_key, expect_json, as_seen = path[1], path[2], query[1], bool(query[2]), bool(query[3])

    def authorise(role: str) -> tuple[Actor, RegisteredCache]:
        actor = base.bearer(call.headers.get("authorization", ""))
        return actor, registry.recent(actor, name, role)

    def get() -> tuple[int, Entry | None]:
        return 200, look_up(*authorise(READ), key, legacy_key, expect_json=expect_json, as_seen=as_seen)

    try:
        if call.method == "GET":
            status, entry = await here_or_on_thread(get)
        else:
            actor, cache = await here_or_on_thread(authorise, WRITE)
            cache.store.require("write")
            store = partial(put, actor, cache, key, await call.body(), expect_json=expect_json, as_seen=as_seen)
            status, entry = await asyncio.get_running_loop().run_in_executor(None, store)
    except (CacheappError, DatabaseError) as error:
        problem = problems.from_error(error)
        await call.answer(problem.status_code, [*problem.items(), _NO_STORE], problem.content)
        return True
    if entry is None:
        await call.answer(404, [("content-type", problems.CONTENT_TYPE), _NO_STORE], _MISS)
    else:
        await call.answer(status, *rendered(entry))
    return True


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
    actor: Actor,
    cache: RegisteredCache,
    key: str,
    body: bytes,
    *,
    replace: bool = False,
    expect_json: bool,
    as_seen: bool,
) -> tuple[int, Entry]:
    """Store the entry in a request's body. Returns the status, and the entry that the cache now holds."""
    with large_body_lock(len(body)):
        entry = wire.from_json(keys.current_key(key), base.parse_body(body))
        if entry.has_prompt and cache.keep_prompts:
            entry = with_blanked_prompt(entry, Blanker())
        store = registry.counted_store(actor, cache, as_seen or entry.as_seen)
        event = store.put(entry, overwrite=replace, expect_json=expect_json)
    if event.error:
        raise event.error
    assert event.entry is not None
    if entry.reply.raw or entry.reply.usage.total is not None:
        _count_payment(store, entry, event)
    return 201 if event.wrote and not replace else 200, event.entry


def _count_payment(store: CountedStore, sent: Entry, event: CacheEvent) -> None:
    """The writer paid for a new reply, also for one that lost a race. A stream's tail is no write."""
    is_new = event.wrote or (event.entry and event.entry.reply_hash != sent.reply_hash)
    # A server's proxy has counted its own calls.
    is_proxied = sent.request and hosts.is_proxy_path("/" + sent.request.url.partition("://")[2].partition("/")[2])
    if is_new and not is_proxied:
        reply = event.entry.reply if event.wrote and event.entry else providers.with_raw(sent.reply)
        if reply.usage.total is not None:
            store.count_payment(sent.key, reply, sent.request.host if sent.request else None)


def rendered(entry: Entry) -> tuple[list[tuple[str, str]], bytes]:
    """The headers and the body of the answer that gives an entry."""
    body = wire.encode(entry)
    tag = f'"{xxhash.xxh3_128_hexdigest(body)}"'
    return [("content-type", "application/json"), ("etag", tag), ("cache-control", "private, no-cache")], body
