"""Turns attached harnessr recordings into runs."""

import hashlib
from itertools import groupby

from django.db.models import Count, Max

from cacheapp.audit import recording
from cacheapp.core import jsontext, storing
from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.limits import MIB
from cacheapp.core.reply import KeptRequest, Reply
from cacheapp.runs.record import HIT, MISS, UNCACHED, RunCall, RunHeader, RunRecord
from cacheapp.server.models import RecordedStep, RegisteredCache
from cacheapp.server.recordings import steps

_read: BoundedMemo[object, dict[str, RunRecord]] = BoundedMemo(64 * MIB)


def records(cache: RegisteredCache) -> dict[str, RunRecord]:
    """By the run's id."""
    rows = steps.attached(cache)
    attached = tuple(rows.order_by("recording").values_list("recording").annotate(steps=Count("*"), last=Max("pk")))
    if not attached:
        return {}
    revision = RegisteredCache.objects.filter(pk=cache.pk).values_list("revision", flat=True).first()
    if (found := _read.get(version := (cache.pk, cache.path, revision, attached))) is None:
        by_name = groupby(rows.order_by("recording", "pk"), lambda row: row.recording)
        made = [_record(cache, name, list(group)) for name, group in by_name]
        texts = (call.request.body for each in made for call in each.calls if call.request)
        _read.put(version, found := {each.header.id: each for each in made}, sum(1000 + len(text) for text in texts))
    return found


def _record(cache: RegisteredCache, name: str, rows: list[RecordedStep]) -> RunRecord:
    holds, calls = cache.store.reader().holds, []
    recorded = sorted(((steps.from_row(row), row.matched_key) for row in rows), key=lambda pair: pair[0].number)
    last = min((step.started for step, _ in recorded if step.started), default=0.0)
    for number, (step, matched_key) in enumerate(recorded):
        # A recording's times are whole seconds, and no two calls of a run may have the same.
        last, reply = round(max(step.started or 0, last + 1e-5 * bool(number)), 6), step.reply
        outcome = HIT if reply.cached else MISS if storing.is_storable(reply) else UNCACHED
        key = recording.answering_key(step, holds) or step.key or matched_key
        calls.append(
            RunCall(
                last,
                key,
                0,
                outcome,
                "failed" if outcome == UNCACHED else None,
                model=reply.model,
                usage=reply.usage if reply.usage.total else None,
                group=key[:16],
                request=None if step.prompt is None else KeptRequest("", jsontext.dump({"messages": step.prompt})),
                recorded=Reply(reply.text, reply.model, reply.finish_reason, reply.usage, reply.ok),
            )
        )
    run_id = f"recording-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
    return RunRecord.of(RunHeader(run_id, calls[0].time, name, source="recording", ended=last), calls)
