"""The providers that the proxy may forward to. They are set on the command line alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from django.db import IntegrityError
from django.db.models import QuerySet

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.providers import hosts
from cacheapp.server import database, names
from cacheapp.server.auth import log
from cacheapp.server.auth.access import OWNER, Actor
from cacheapp.server.models import RegisteredCache, Upstream
from cacheapp.server.query_memo import QueryMemo


@dataclass(frozen=True, slots=True)
class KnownUpstream:
    """`cache_ids` are the caches that may spend the key or, where there is no key, use the upstream at all."""

    name: str
    url: str
    key_env: str
    cache_ids: frozenset[int] | None

    def serves(self, cache: RegisteredCache) -> bool:
        return self.cache_ids is None or cache.pk in self.cache_ids


def add(actor: Actor, name: str, url: str, key_env: str | None, caches: Sequence[RegisteredCache]) -> Upstream:
    actor.require(OWNER)
    names.check(name, "proxy upstream")
    hosts.check_key_variable(key_env)
    if key_env and not caches:
        raise BadInput("--key-env needs --cache, to say whose writers may spend that key.")
    for cache in caches:
        cache.store.require("write")
    try:
        with database.write_transaction():
            upstream = Upstream.objects.create(
                name=name, url=hosts.checked_base_url(url), key_env=key_env or "", all_caches=not caches
            )
            upstream.caches.set(caches)
            log.record(actor, "added upstream", detail=f"{name}: {upstream.url}")
    except IntegrityError:
        raise BadInput(f"There is already an upstream named {name}. Remove it first.", "exists") from None
    return upstream


def remove(actor: Actor, name: str) -> None:
    actor.require(OWNER)
    if not Upstream.objects.filter(name=name).delete()[0]:
        raise NotFound(f"There is no upstream named {name!r:.80}.")
    log.record(actor, "removed upstream", detail=name)


def listed() -> QuerySet[Upstream]:
    return Upstream.objects.prefetch_related("caches")


def for_cache(cache: RegisteredCache) -> list[KnownUpstream]:
    return [each for each in map(_known, listed()) if each.serves(cache)]


def recent(name: str) -> KnownUpstream:
    """An upstream, as it was up to a second ago."""
    found = _recent.get(name)
    if found is None:
        raise NotFound(
            f"There is no upstream named {name!r:.80}. The server's admin adds one with `cacheapp upstream`."
        )
    return found


def _known(upstream: Upstream) -> KnownUpstream:
    cache_ids = None if upstream.all_caches else frozenset(cache.pk for cache in upstream.caches.all())
    return KnownUpstream(upstream.name, upstream.url, upstream.key_env, cache_ids)


def _load(name: str) -> KnownUpstream | None:
    found = listed().filter(name=name).first() if re.fullmatch(names.PATTERN, name) else None
    return _known(found) if found else None


_recent = QueryMemo(_load)
