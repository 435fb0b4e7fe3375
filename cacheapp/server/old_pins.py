"""Pins were once kept in the database. This moves them into their cache, where every machine sees them."""

from contextlib import suppress

from cacheapp.core.errors import CacheappError
from cacheapp.runs import pins, upkeep
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import as_runs


def move(cache: RegisteredCache) -> None:
    """Move the pins that the database still holds into the cache."""
    for row in cache.pins.all():
        if record := as_runs.records(cache).get(row.run):
            upkeep.pin_run(cache.store, record, requests=cache.keep_prompts)
        else:
            pins.add(cache.store, pins.Pin(row.run, row.name or None))
        row.delete()


def move_and_list(cache: RegisteredCache) -> list[pins.Pin]:
    """Every pin of a cache, with those that cannot be moved yet."""
    with suppress(CacheappError):
        move(cache)
    waiting = [pins.Pin(row.run, row.name or None) for row in cache.pins.all()]
    return list(dict.fromkeys([*(() if cache.store.why_missing() else pins.listed(cache.store)), *waiting]))
