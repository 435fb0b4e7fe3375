"""Notices a token that asks the proxy for many samples of one request, and gets the same reply each time."""

import time
from contextlib import suppress

from django.db import DatabaseError
from django.utils import timezone

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.limits import MIB
from cacheapp.gateway.messages import CacheRequest
from cacheapp.server.auth.access import Actor
from cacheapp.server.background import jobs
from cacheapp.server.models import RegisteredCache

MANY, _SECONDS = 4, 600

_asked: BoundedMemo[object, tuple[int, float]] = BoundedMemo(8 * MIB)
_next_note: dict[int, float] = {}


def count(actor: Actor, cache: RegisteredCache, request: CacheRequest) -> None:
    if not (request.call and request.call.is_sampled and request.read) or request.names_draw or request.bypass:
        return
    now, identity = time.monotonic(), (cache.pk, actor.digest, request.key)
    times, first = _asked.get(identity) or (0, now)
    _asked.put(identity, asked := (times + 1, first) if now - first < _SECONDS else (1, now), 0)
    if asked[0] == MANY and now >= _next_note.get(cache.pk, 0):
        _next_note[cache.pk] = now + 60
        jobs.start(lambda: _note(actor, cache))


def _note(actor: Actor, cache: RegisteredCache) -> None:
    with suppress(DatabaseError):
        RegisteredCache.objects.filter(pk=cache.pk).update(repeated_at=timezone.now(), repeated_to=actor.name)
