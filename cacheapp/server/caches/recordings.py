"""Attaches harnessr recordings to a cache: prompts for its entries, and look-ups for its history."""

import time
from collections import Counter, defaultdict
from itertools import chain, count
from typing import Any, cast

from django.db.models import Count

from cacheapp.audit import recording
from cacheapp.audit.recording import Step
from cacheapp.core.counts import Counts
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.server import database
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.index import indexer, tables
from cacheapp.server.models import Audit, RecordedStep, RegisteredCache
from cacheapp.server.recordings import steps
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import history

_FIELDS = ["recording", "key", "legacy_key", "match", "content"]


def attach(actor: Actor, cache: RegisteredCache, name: str, data: bytes) -> int:
    """Attach a recording, and return how many of its steps were counted as look-ups. In an untrusted cache none is."""
    actor.require(ADMIN)
    cache.store.require("write")
    recorded = recording.parse(data, name)
    if not _is_about(cache, recorded):
        raise BadInput(f"No step of {name} matches an entry of {cache.name}, so it is another cache's recording.")
    with database.write_transaction():
        known = {row.identity: row for row in cache.steps.all()}
        name = _free_name(name, recorded, known)
        rows = {step.identity: steps.to_row(cache, name, step) for step in recorded}
        new = [step for step in recorded if cache.trusted and not _was_counted(known.get(step.identity))]
        for identity, row in rows.items():
            earlier: Any = known[identity].content if identity in known else {"counted": None}
            row.content = {**_content(row), "counted": (earlier or {}).get("counted", 0)}
        for step in new:
            _content(rows[step.identity])["counted"] = time.time()
        options: dict[str, Any] = {"unique_fields": ["cache", "identity"], "update_fields": _FIELDS}
        RecordedStep.objects.bulk_create(rows.values(), update_conflicts=True, **options)
        _recheck(cache, {key for step in recorded for key in (step.key, step.legacy_key) if key})
        _count(cache, new, 1)
        log.record(actor, "attached a recording", cache, f"{name}: {counted(len(recorded), 'step')}")
    runs = IndexedRunLog(cache)
    for record in runs.recordings.values():
        runs.index(record.header)
    return len(new)


def detach(actor: Actor, cache: RegisteredCache, name: str) -> None:
    """Forget a recording, and take its look-ups out of the counters."""
    actor.require(ADMIN)
    with database.write_transaction():
        rows = list(steps.attached(cache).filter(recording=name))
        if not rows:
            raise NotFound(f"No recording named {name!r:.80} is attached.")
        # What a step added is not known if an older version attached it. Its row stays, blank, so that it counts once.
        known = [row for row in rows if _content(row).get("counted", 0) != 0]
        _count(cache, [steps.from_row(row) for row in known if (_content(row)["counted"] or 0) > cache.cleared_at], -1)
        for batch in indexer.batched([row.identity for row in known]):
            cache.steps.filter(identity__in=batch).delete()
        steps.blank(steps.attached(cache).filter(recording=name))
        log.record(actor, "detached a recording", cache, name)
    _recheck(cache, {key for row in rows for key in (row.key, row.legacy_key, row.matched_key) if key})
    IndexedRunLog(cache).drop_deleted()
    tables.scrub(cache)


def listed(cache: RegisteredCache) -> dict[str, int]:
    """Each attached recording's name, and its number of steps."""
    return dict(steps.attached(cache).order_by("recording").values_list("recording").annotate(count=Count("*")))


def _content(row: RecordedStep) -> dict[str, Any]:
    return cast(dict[str, Any], row.content)


def _was_counted(row: RecordedStep | None) -> bool:
    return row is not None and (row.content is None or _content(row).get("counted", 0) is not None)


def _is_about(cache: RegisteredCache, recorded: list[Step]) -> bool:
    holds, matches = cache.store.reader().holds, {step.match for step in recorded if step.key is None}
    if any(recording.answering_key(step, holds) for step in recorded):
        return True
    replies = (entry.reply for entry in cache.store.entries()) if matches else ()
    return any(recording.text_match(reply.model, reply.text) in matches for reply in replies)


def _free_name(name: str, recorded: list[Step], known: dict[str, RecordedStep]) -> str:
    """A copy of an attached recording, or a longer one of the same run, takes its name. Any other gets its own."""
    if same := next((known[step.identity].recording for step in recorded if step.identity in known), ""):
        return same
    taken = {row.recording for row in known.values()}
    return next(each for each in chain([name], (f"{name} ({number})" for number in count(2))) if each not in taken)


def _count(cache: RegisteredCache, new: list[Step], sign: int) -> None:
    """A cached step was a hit, and a live one a miss, in the hour when it ran."""
    by_hour: dict[float, Counts] = defaultdict(Counts)
    entry_hits: dict[float, Counter[str]] = defaultdict(Counter)
    holds = cache.store.reader().holds
    for step in new:
        hour = min(step.started or time.time(), time.time()) // history.HOUR * history.HOUR
        key = recording.answering_key(step, holds)
        by_hour[hour].count_lookup(Entry(key or "", step.reply) if step.reply.cached else None)
        if key and step.reply.cached:
            entry_hits[hour][key] += sign
    for hour, counts in by_hour.items():
        history.add(cache, counts, hour, sign)
        history.add_entry_hits(cache, entry_hits[hour], hour)


def _recheck(cache: RegisteredCache, keys: set[str]) -> None:
    indexer.refresh(cache, keys | steps.match_by_text(cache))
    Audit.objects.filter(cache=cache).delete()
