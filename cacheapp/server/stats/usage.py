"""Counts the look-ups of programs that read a directory themselves, from their usage reports."""

import time
from collections import defaultdict
from itertools import islice
from typing import Any

from cacheapp.core import jsontypes
from cacheapp.core.counts import Counts
from cacheapp.runs.log import log_of, uses
from cacheapp.server import database
from cacheapp.server.index import indexer
from cacheapp.server.models import IndexedEntry, RegisteredCache, UsageRun
from cacheapp.server.stats import history
from cacheapp.stores.usage import UsageReport
from cacheapp.system import os_errors

KEPT_REPORTS = 10_000
"""For reports over REST, and for those in the directory. An older run that reports again is counted from zero."""


def receive(cache: RegisteredCache, actor: str, run: str, totals: Counts) -> None:
    """Count a report that was sent over REST."""
    with database.write_transaction():
        _count(cache, [UsageReport(run, totals, time.time())], {}, actor)
        cache.runs.filter(run=run).update(sent=time.time())
        sent = cache.runs.filter(sent__isnull=False)
        for oldest in sent.order_by("-sent").values_list("sent", flat=True)[KEPT_REPORTS : KEPT_REPORTS + 1]:
            sent.filter(sent__lte=oldest).delete()


def collect(cache: RegisteredCache, seen: dict[str, int] | None = None) -> None:
    """Count the reports in the directory. Those of an untrusted cache are a stranger's claims."""
    reports = cache.store.usage
    if reports is None or not cache.trusted:
        return
    seen = {} if seen is None else seen
    now_seen = dict(seen)
    with os_errors.translated(f"read the usage reports in {cache.path}"):
        if reports.read(dict(seen)) or reports.last_clear().time > cache.cleared_at:
            # Read again under the write lock: an older report counted after a newer would look like a reset.
            with database.write_transaction():
                cleared = reports.last_clear()
                if RegisteredCache.objects.filter(pk=cache.pk, cleared_at__lt=cleared.time).exists():
                    history.reset(cache, cleared.time)
                    _take_as_counted(cache, cleared.runs)
                _count(cache, reports.read(now_seen), cleared.runs)
    seen.update(now_seen)


def trim(cache: RegisteredCache, seen: dict[str, int]) -> None:
    """Delete the oldest reports, if `collect` has `seen` them. Their counts stay."""
    if cache.store.usage and not cache.store.frozen:
        with os_errors.translated(f"tidy the usage reports in {cache.path}"):
            dropped = cache.store.usage.drop_old(seen, KEPT_REPORTS)
        for runs in indexer.batched(dropped):
            cache.runs.filter(run__in=runs).delete()
        for run in dropped:
            del seen[run]


def note_uses_by_runs(cache: RegisteredCache) -> None:
    """Give each entry the time of its last hit in a recorded run. Its count of hits stays as it is."""
    rows = ((when, cache.pk, key, when) for key, when in uses(log_of(cache.store)))
    while batch := list(islice(rows, indexer.BATCH)):
        with database.write_transaction():
            database.execute_many(
                f"UPDATE {IndexedEntry._meta.db_table} SET last_used = %s "
                "WHERE cache_id = %s AND key = %s AND COALESCE(last_used, 0) < %s",
                batch,
            )


def disregard(cache: RegisteredCache) -> None:
    """Take the reports as they stand for counted, so that trusting a cache adopts none of its claims."""
    with os_errors.translated(f"read the usage reports in {cache.path}"):
        reports = cache.store.usage.read() if cache.store.usage else []
    _take_as_counted(cache, {report.run: report.totals for report in reports})


def _take_as_counted(cache: RegisteredCache, runs: dict[str, Counts]) -> None:
    rows = [UsageRun(cache=cache, run=run, totals=jsontypes.dump(totals)) for run, totals in runs.items()]
    UsageRun.objects.bulk_create(rows, update_conflicts=True, unique_fields=["cache", "run"], update_fields=["totals"])


def _count(cache: RegisteredCache, reports: list[UsageReport], if_new: dict[str, Counts], actor: str = "") -> None:
    """Add what the reports have gained, in a few queries: there can be thousands, and other writers wait."""
    counted, now = dict(if_new), time.time()
    for runs in indexer.batched([report.run for report in reports]):
        known = cache.runs.filter(run__in=runs).values_list("run", "totals")
        counted |= {run: jsontypes.load(Counts, totals) for run, totals in known}
    by_hour, activity = defaultdict[float, Counts](Counts), []
    for report in sorted(reports, key=lambda report: report.modified):
        if gain := report.totals.since(counted.get(report.run, Counts())):
            when = min(max(report.modified, 0), now)
            by_hour[when - when % history.HOUR].add(gain)
            detail = f"{gain.hits:,} hit, {gain.misses:,} missed, {gain.writes:,} stored"
            activity.append((when, "report", "", report.run, detail))
    _take_as_counted(cache, {report.run: report.totals for report in reports})
    for hour, gain in by_hour.items():
        history.add(cache, gain, hour)
        history.add_spent(cache, actor, gain.spent, hour)
    history.add_activity(cache, [(*item, "") for item in activity[-history.KEPT_ACTIVITY :]])


def all_hits_name_their_entry(cache: RegisteredCache) -> bool:
    """Whether the hits of each entry are known. A usage report gives only totals."""
    totals: Any = cache.runs.values_list("totals", flat=True)
    return bool(cache.lookups) and not any(each.get("hits") for each in totals[:1000])
