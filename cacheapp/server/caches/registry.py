"""Finds a registered cache, for those who may use it."""

import os
from contextlib import suppress
from functools import partial

from django.db.models import QuerySet

from cacheapp.core.errors import NotFound
from cacheapp.server import registrations
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, READ, Actor
from cacheapp.server.models import RegisteredCache
from cacheapp.server.query_memo import QueryMemo
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores import discovery, locations
from cacheapp.stores.counted import CountedStore
from cacheapp.system.event_loop import refuse_to_wait


def visible(actor: Actor) -> QuerySet[RegisteredCache]:
    return (
        RegisteredCache.objects.all()
        if actor.cache_ids is None
        else RegisteredCache.objects.filter(pk__in=actor.cache_ids)
    )


def get(actor: Actor, name: str, need: str = READ) -> RegisteredCache:
    return _seen_by(actor, name, _load(name), need)


def recent(actor: Actor, name: str, need: str = READ) -> RegisteredCache:
    """The registration as it was up to a second ago, for look-ups and writes. Its counters are stale."""
    return _seen_by(actor, name, _recent.get(name), need)


def find(reference: str) -> RegisteredCache | None:
    """The cache that has this name or is at this location, for the command line."""
    root = locations.resolve(reference)
    if named := _load(reference):
        registrations.refuse_two_meanings(reference, named.path)
    return named or _without_untrusted_fallback(at_location(root) or at_location(discovery.whole_of(root)))


def set_keep_prompts(actor: Actor, cache: RegisteredCache, keep: bool) -> None:
    actor.require(ADMIN)
    cache.store.require("write")
    if keep != cache.keep_prompts:
        update(cache, keep_prompts=keep)
        log.record(actor, "changed settings", cache, "keeps prompts" if keep else "keeps no prompts")


def update(cache: RegisteredCache, **fields: object) -> None:
    RegisteredCache.objects.filter(pk=cache.pk).update(**fields)
    cache.refresh_from_db(fields=list(fields))
    _recent.forget()


def _load(name: str) -> RegisteredCache | None:
    return (
        _without_untrusted_fallback(RegisteredCache.objects.filter(name=name).first()) if name.isprintable() else None
    )


def _without_untrusted_fallback(cache: RegisteredCache | None) -> RegisteredCache | None:
    if cache and cache.store.fallback and (other := at_location(cache.store.fallback.location)) and not other.trusted:
        cache.store.ignore_fallback()
    return cache


def at_location(root: str) -> RegisteredCache | None:
    """The cache at a resolved location. Its registered path may since have become a link to there."""
    paths = RegisteredCache.objects.values_list("path", flat=True)
    here = [path for path in paths if path == root]
    if not here:
        # Resolving takes a system call for each part of a path, and this takes one.
        identity = _identity(root)
        here = [path for path in paths if _identity(path) == identity and locations.resolve(path) == root]
    return RegisteredCache.objects.filter(path=here[0]).first() if here else None


def _identity(path: str) -> int | None:
    with suppress(OSError, ValueError):
        return os.stat(path).st_ino
    return None


def _seen_by(actor: Actor, name: str, cache: RegisteredCache | None, need: str = READ) -> RegisteredCache:
    """Check access. A cache outside a token's list is answered exactly as one that does not exist."""
    if cache is None or not actor.sees(cache.pk):
        raise NotFound(f"There is no cache named {name!r:.80} for this token.")
    actor.require(need)
    return cache


_recent = QueryMemo(_load)


def counted_store(actor: Actor, cache: RegisteredCache, as_seen: bool = False) -> CountedStore:
    """The shared look-up and write, counted in the ledger. The caller has checked the token's role."""
    if not cache.is_quick:
        refuse_to_wait()
    store = cache.store.require("look_up")
    require_trusted(cache)
    return CountedStore(store, partial(ledger.record, actor, cache), cache.keep_prompts, actor.name, as_seen)


def require_trusted(cache: RegisteredCache) -> None:
    registrations.require_trusted(cache.name, cache.trusted)


def forget_recent() -> None:
    """Have this process's next look-up read the registrations again."""
    _recent.forget()
