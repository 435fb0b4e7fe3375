"""Counts the look-ups of programs that read a directory themselves, from their usage reports."""

import re
import time

from cacheapp import files
from cacheapp.core.counts import COUNTERS, Counts
from cacheapp.core.errors import BadInput
from cacheapp.server.models import Cache
from cacheapp.server.services import database, history, lookups
from cacheapp.server.services.access import WRITE, Actor
from cacheapp.stores import usage
from cacheapp.stores.usage import RUN_PATTERN, Report

KEPT_RUNS = 10_000
"""Of those that report over REST. An older one that reports again is counted from zero."""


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
        _count(cache, Report(run, totals, time.time()), Counts())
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
                for report in usage.read_reports(cache.path, now_seen):
                    _count(cache, report, cleared.runs.get(report.run, Counts()))
    seen.update(now_seen)


def disregard(cache: Cache) -> None:
    """Take the reports as they stand for counted, so that trusting a cache adopts none of its claims."""
    with files.explained(f"read the usage reports in {cache.path}"):
        _take_as_counted(cache, {report.run: report.totals for report in usage.read_reports(cache.path)})


def _take_as_counted(cache: Cache, runs: dict[str, Counts]) -> None:
    for run, totals in runs.items():
        cache.runs.update_or_create(run=run, defaults={"totals": totals.to_json()})


def totals_in(cache: Cache) -> Counts:
    """For a directory that is not registered: what its reports add up to since the last clear."""
    totals, cleared = Counts(), usage.last_clear(cache.path).runs
    for report in [] if cache.read_only else usage.read_reports(cache.path):
        totals.add(report.totals.since(cleared.get(report.run, Counts())))
    return totals


def _count(cache: Cache, report: Report, if_new: Counts) -> None:
    run, _ = cache.runs.get_or_create(run=report.run, defaults={"totals": if_new.to_json()})
    gain = report.totals.since(Counts.from_json(run.totals))
    cache.runs.filter(pk=run.pk).update(totals=report.totals.to_json())
    if gain:
        history.add(cache, gain, report.modified)
        detail = f"{gain.hits:,} hit, {gain.misses:,} missed, {gain.writes:,} stored"
        history.add_activity(cache, [(min(max(report.modified, 0), time.time()), "report", "", report.run, detail)])


def _only_item(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
