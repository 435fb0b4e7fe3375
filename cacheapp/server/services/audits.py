"""Audits a registered cache, with the same code as `cacheapp audit`, and keeps the last report."""

import hashlib
import logging
import threading
import time
from collections import Counter
from contextlib import suppress

from django.db import DatabaseError, connection
from django.utils import timezone

from cacheapp import files
from cacheapp.audit import auditor, findings
from cacheapp.audit.report import Report
from cacheapp.audit.sources import Source
from cacheapp.core.errors import CacheappError
from cacheapp.core.progress import Progress, no_progress
from cacheapp.server.models import Audit, Cache
from cacheapp.server.services import database, jobs, presence, steps
from cacheapp.server.services.index import syncing
from cacheapp.stores import layout, media, sums, trash

KEPT_PER_KIND = 100
_DRIFT_EXAMPLES = 5
_DRIFT_KINDS = {findings.ADDED: "added", findings.CHANGED: "changed", findings.REMOVED: "removed"}

logger = logging.getLogger(__name__)


def run(cache: Cache, progress: Progress = no_progress) -> Report:
    """Read every file now. Raises for a cache that is missing or has no entries."""
    presence.require(cache)
    fingerprint = fingerprint_of(cache)
    recorded = [steps.from_row(row) for row in steps.attached(cache)]
    try:
        with files.explained(f"audit {cache.path}"):
            source = source_of(cache)
            report = auditor.audit(source, steps=recorded or None, progress=progress)
    except CacheappError as error:
        _save(cache, fingerprint, verdict="", report=None, drift={}, error=str(error))
        raise
    kept = report.shortened(KEPT_PER_KIND).to_json()
    _save(cache, fingerprint, verdict=report.verdict, report=kept, drift=_drift(report), error="")
    return report


def source_of(cache: Cache) -> Source:
    """An upload is audited with whatever came beside it in its archive, other caches aside."""
    siblings = Cache.objects.filter(archive_root=cache.archive_root).exclude(pk=cache.pk)
    others = [each.found for each in siblings] if cache.archive_root else []
    return Source(cache.name, cache.archive_root or cache.path, [cache.found], passed_over=others)


def last(cache: Cache, *, with_report: bool = True) -> Audit | None:
    found = Audit.objects.filter(cache=cache)
    return (found if with_report else found.defer("report")).first()


def is_running(audit: Audit | None) -> bool:
    return audit is not None and time.time() - audit.heartbeat < jobs.STALLED_SECONDS


def is_current(cache: Cache, audit: Audit | None) -> bool:
    return audit is not None and audit.fingerprint == fingerprint_of(cache)


def up_to_date(cache: Cache, *, start: bool = True) -> Audit | None:
    """A small cache is audited now. A large one that has changed is audited in the background."""
    if presence.why_missing(cache):
        return last(cache)
    if syncing.is_small(cache):
        with suppress(CacheappError):
            run(cache)
        # The watcher may be at it too, but this report is already the newest.
        Audit.objects.filter(cache=cache).update(heartbeat=0)
    elif start and not is_current(cache, last(cache, with_report=False)) and claim(cache):
        threading.Thread(target=_run_and_close, args=(cache,), name=f"audit {cache.name}", daemon=True).start()
    return last(cache)


def claim(cache: Cache) -> bool:
    """Mark an audit as under way, unless one is. One whose process has died no longer counts."""
    with database.writing():
        if is_running(last(cache, with_report=False)) or not Cache.objects.filter(pk=cache.pk).exists():
            return False
        Audit.objects.update_or_create(cache=cache, defaults={"heartbeat": time.time(), "done": 0, "total": 0})
        return True


def run_claimed(cache: Cache, also: Progress = no_progress) -> None:
    row = Audit.objects.filter(cache=cache)
    try:
        with suppress(CacheappError), jobs.beating(row, also) as progress:
            run(cache, progress)
    finally:
        row.update(heartbeat=0)


def fingerprint_of(cache: Cache) -> str:
    """Changes when a file is added or removed, when the indexer sees one change, and on a freeze."""
    stamps: list[object] = []
    with suppress(OSError, CacheappError), cache.reader() as reader:
        paths = [] if cache.read_only else [sums.PATH]
        if not layout.in_bucket(cache.path):
            stamps.append(reader.marks())
            paths += ["", trash.FOLDER] if paths else []
        stamps += [media.at(cache.path).info(path) for path in paths]
    revision = Cache.objects.filter(pk=cache.pk).values_list("revision", flat=True).first()
    return hashlib.sha256(repr((revision, stamps)).encode()).hexdigest()


def _run_and_close(cache: Cache) -> None:
    try:
        run_claimed(cache)
    except DatabaseError as error:
        logger.warning("The audit of %s cannot be saved: %s", cache.name, error)
    finally:
        connection.close()


def _save(cache: Cache, fingerprint: str, *, report: object, **fields: object) -> None:
    with database.writing():
        if Cache.objects.filter(pk=cache.pk).exists():
            fields |= {"report": report, "fingerprint": fingerprint, "finished": timezone.now()}
            Audit.objects.update_or_create(cache=cache, defaults=fields)


def _drift(report: Report) -> dict[str, dict[str, object]]:
    """For the banner: how many files were added, changed or removed since the freeze, and the first few."""
    counts: Counter[str] = Counter()
    paths: dict[str, list[str | None]] = {}
    for finding in report.findings:
        if finding.code == "drift":
            kind = _DRIFT_KINDS.get(finding.message, "not understood")
            counts[kind] += 1
            if counts[kind] <= _DRIFT_EXAMPLES:
                paths.setdefault(kind, []).append(finding.path)
    return {kind: {"count": count, "paths": paths[kind]} for kind, count in counts.items()}
