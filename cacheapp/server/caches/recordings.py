"""Attaches harnessr recordings to a cache: prompts for its entries, and look-ups for its history."""

import time
from collections import Counter, defaultdict

from django.db.models import Count

from cacheapp.audit import recording
from cacheapp.audit.recording import Step
from cacheapp.core.counts import Counts
from cacheapp.core.errors import NotFound
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.server import database
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.index import indexer
from cacheapp.server.models import Audit, RecordedStep, RegisteredCache
from cacheapp.server.recordings import steps
from cacheapp.server.stats import history

_FIELDS = ["recording", "key", "legacy_key", "match", "content"]


def attach(actor: Actor, cache: RegisteredCache, name: str, data: bytes) -> int:
    """Attach a recording, and return how many of its steps had not been counted before."""
    actor.require(ADMIN)
    cache.store.require("write")
    recorded = recording.parse(data, name)
    with database.write_transaction():
        known = set(cache.steps.values_list("identity", flat=True))
        new = [step for step in recorded if step.identity not in known]
        RecordedStep.objects.bulk_create(
            [steps.to_row(cache, name, step) for step in recorded],
            update_conflicts=True,
            unique_fields=["cache", "identity"],
            update_fields=_FIELDS,
        )
        _recheck(cache, {key for step in recorded for key in (step.key, step.legacy_key) if key})
        _count(cache, new)
        log.record(actor, "attached a recording", cache, f"{name}: {counted(len(recorded), 'step')}")
    return len(new)


def detach(actor: Actor, cache: RegisteredCache, name: str) -> None:
    """Forget a recording's prompts and replies. Its look-ups stay in the history."""
    actor.require(ADMIN)
    rows = steps.attached(cache).filter(recording=name)
    keys = {key for pair in rows.values_list("key", "legacy_key") for key in pair if key}
    if not steps.blank(rows):
        raise NotFound(f"No recording named {name!r:.80} is attached.")
    log.record(actor, "detached a recording", cache, name)
    _recheck(cache, keys)
    database.scrub()


def listed(cache: RegisteredCache) -> dict[str, int]:
    """Each attached recording's name, and its number of steps."""
    return dict(steps.attached(cache).order_by("recording").values_list("recording").annotate(count=Count("*")))


def _count(cache: RegisteredCache, new: list[Step]) -> None:
    """A cached step was a hit, and a live one a miss, in the hour when it ran."""
    by_hour: dict[float, Counts] = defaultdict(Counts)
    entry_hits: dict[float, Counter[str]] = defaultdict(Counter)
    holds = cache.store.reader().holds
    for step in new:
        hour = min(step.started or time.time(), time.time()) // history.HOUR * history.HOUR
        key = recording.answering_key(step, holds)
        by_hour[hour].count_lookup(Entry(key or "", step.reply) if step.reply.cached else None)
        if key and step.reply.cached:
            entry_hits[hour][key] += 1
    for hour, counts in by_hour.items():
        history.add(cache, counts, hour)
        history.add_entry_hits(cache, entry_hits[hour], hour)


def _recheck(cache: RegisteredCache, keys: set[str]) -> None:
    indexer.refresh(cache, keys)
    Audit.objects.filter(cache=cache).delete()
