"""Attached harnessr recordings, read as runs."""

import hashlib
from itertools import groupby

from django.db.models import Count, Max

from cacheapp.audit import recording
from cacheapp.audit.recording import Step
from cacheapp.core import storing
from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.limits import MIB
from cacheapp.runs.record import HIT, MISS, UNCACHED, RunCall, RunHeader, RunRecord
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import steps

_read: BoundedMemo[object, list[RunRecord]] = BoundedMemo(32 * MIB)


def records(cache: RegisteredCache) -> list[RunRecord]:
    rows = steps.attached(cache)
    attached = tuple(rows.order_by("recording").values_list("recording").annotate(steps=Count("*"), last=Max("pk")))
    version = cache.pk, cache.path, cache.revision, attached
    if attached and (found := _read.get(version)) is None:
        by_name = groupby(rows.order_by("recording", "pk"), lambda row: row.recording)
        found = [_record(cache, name, list(map(steps.from_row, group))) for name, group in by_name]
        _read.put(version, found, 500 * sum(len(each.calls) for each in found))
    return (found or []) if attached else []


def _record(cache: RegisteredCache, name: str, recorded: list[Step]) -> RunRecord:
    holds, calls = cache.store.reader().holds, []
    last = min((step.started for step in recorded if step.started), default=0.0)
    for step in sorted(recorded, key=lambda step: step.number):
        last, reply = max(step.started or 0, last), step.reply
        outcome = HIT if reply.cached else MISS if storing.is_storable(reply) else UNCACHED
        key = recording.answering_key(step, holds) or step.key or ""
        reason, usage = "failed" if outcome == UNCACHED else None, reply.usage if reply.usage.total else None
        calls.append(
            RunCall(last, key, 0, outcome, reason, model=reply.model, usage=usage, group=f"step {step.number}")
        )
    run_id = f"recording-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
    return RunRecord.of(RunHeader(run_id, calls[0].time, name, source="recording", ended=last), calls)
