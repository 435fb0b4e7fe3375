"""Counts the look-ups of programs that read a directory themselves, from their usage reports."""

import re
import time
from collections import defaultdict

from cacheapp import files
from cacheapp.core.counts import COUNTERS, Counts
from cacheapp.core.errors import BadInput
from cacheapp.server.models import Cache, UsageRun
from cacheapp.server.services import database, history, lookups
from cacheapp.server.services.access import WRITE, Actor
from cacheapp.server.services.index import syncing
from cacheapp.stores import usage
from cacheapp.stores.usage import RUN_PATTERN, Report

KEPT_RUNS = 10_000
"""For reports over REST, and for those in the directory. An older run that reports again is counted from zero."""


def receive(actor: Actor, cache: Cache, run: str, body: object) -> None:
    """A report sent over REST, such as the row of R's `gr_cache_stats()`."""
    actor.require(WRITE)
    cache.require_writable()
    lookups.require_trusted(cache)
    if not re.fullmatch(RUN_PATTERN, run):
        raise BadInput("A run's name is up to 128 letters, digits and the marks . _ : + @ -")
    # jsonlite writes a data frame as a list of rows, and a number as a list of one.
    body = _only_item(body)
    if isinstance(body, dict):
        body = {name: _only_item(value) for name, value in body.items()}
        if not body.keys() & COUNTERS:
            raise BadInput(f"A usage report needs at least one of {', '.join(COUNTERS)}.")
    totals = Counts.from_json(body)
    if totals.legacy_hits > totals.hits:
        raise BadInput("`legacy_hits` is more than `hits`, which includes them.")
    with database.writing():
        _count(cache, [Report(run, totals, time.time())], {})
        cache.runs.filter(run=run).update(sent=time.time())
        sent = cache.runs.filter(sent__isnull=False)
        for oldest in sent.order_by("-sent").values_list("sent", flat=True)[KEPT_RUNS : KEPT_RUNS + 1]:
            sent.filter(sent__lte=oldest).delete()


def collect(cache: Cache, seen: dict[str, int] | None = None) -> None:
    """Count the reports in the directory. Those of an untrusted cache are a stranger's claims."""
    if cache.read_only or not cache.trusted:
        return
    seen = {} if seen is None else seen
    now_seen = dict(seen)
    with files.explained(f"read the usage reports in {cache.path}"):
        if usage.read_reports(cache.path, dict(seen)) or usage.last_clear(cache.path).time > cache.cleared_at:
            # Read again under the write lock: an older report counted after a newer would look like a reset.
            with database.writing():
                cleared = usage.last_clear(cache.path)
                if Cache.objects.filter(pk=cache.pk, cleared_at__lt=cleared.time).exists():
                    history.reset(cache, cleared.time)
                    _take_as_counted(cache, cleared.runs)
                _count(cache, usage.read_reports(cache.path, now_seen), cleared.runs)
    seen.update(now_seen)


def trim(cache: Cache, seen: dict[str, int]) -> None:
    """`seen` is what `collect` has counted. Those counts stay."""
    if not cache.store.frozen:
        with files.explained(f"tidy the usage reports in {cache.path}"):
            dropped = usage.drop_old_reports(cache.path, seen, KEPT_RUNS)
        for runs in syncing.batched(dropped):
            cache.runs.filter(run__in=runs).delete()
        for run in dropped:
            del seen[run]


def disregard(cache: Cache) -> None:
    """Take the reports as they stand for counted, so that trusting a cache adopts none of its claims."""
    with files.explained(f"read the usage reports in {cache.path}"):
        _take_as_counted(cache, {report.run: report.totals for report in usage.read_reports(cache.path)})


def _take_as_counted(cache: Cache, runs: dict[str, Counts]) -> None:
    rows = [UsageRun(cache=cache, run=run, totals=totals.to_json()) for run, totals in runs.items()]
    UsageRun.objects.bulk_create(rows, update_conflicts=True, unique_fields=["cache", "run"], update_fields=["totals"])


def totals_in(cache: Cache) -> Counts:
    """For a directory that is not registered: what its reports add up to since the last clear."""
    totals, cleared = Counts(), usage.last_clear(cache.path).runs
    for report in [] if cache.read_only else usage.read_reports(cache.path):
        totals.add(report.totals.since(cleared.get(report.run, Counts())))
    return totals


def _count(cache: Cache, reports: list[Report], if_new: dict[str, Counts]) -> None:
    """A directory can hold thousands of reports, and other writers wait meanwhile. So there is no query for each."""
    counted, now = dict(if_new), time.time()
    for runs in syncing.batched([report.run for report in reports]):
        known = cache.runs.filter(run__in=runs).values_list("run", "totals")
        counted |= {run: Counts.from_json(totals) for run, totals in known}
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
    history.add_activity(cache, activity[-history.KEPT_ACTIVITY :])


def _only_item(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
