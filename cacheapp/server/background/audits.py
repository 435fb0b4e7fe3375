"""Audits a registered cache, with the same code as `cacheapp audit`, and keeps the last report."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import datetime

from django.utils import timezone

from cacheapp.audit import auditor, findings
from cacheapp.audit.findings import Finding
from cacheapp.audit.report import Report
from cacheapp.core.errors import CacheappError, Cancelled, Unavailable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import layout
from cacheapp.server import database
from cacheapp.server.background import jobs
from cacheapp.server.index import indexer, rows
from cacheapp.server.models import Audit, RegisteredCache
from cacheapp.server.recordings import steps
from cacheapp.stores import locations
from cacheapp.stores.opener import Source
from cacheapp.stores.reader import WHOLE, Reader, Stamps
from cacheapp.system import files, os_errors

KEPT_PER_KIND = 100
_START_SECONDS = 0.05
_DRIFT_EXAMPLES = 5
_DRIFT_KINDS = {findings.ADDED: "added", findings.CHANGED: "changed", findings.REMOVED: "removed"}


def run(cache: RegisteredCache, progress: Progress = no_progress) -> Report:
    """Read every file now, as a job, and keep the report. For a frozen cache this is the drift check too."""
    cache.store.require_present()
    began, fingerprint = timezone.now(), fingerprint_of(cache)
    recorded = [steps.from_row(row) for row in steps.attached(cache)]
    with jobs.tracked(cache, jobs.AUDIT, also=progress) as job:
        try:
            with os_errors.translated(f"audit {cache.path}"):
                report = auditor.audit(source_of(cache), steps=recorded or None, progress=job)
        except CacheappError as error:
            if not isinstance(error, Cancelled):
                _save(cache, fingerprint, began, verdict="", report=None, drift={}, error=str(error))
            raise
        return _keep(cache, fingerprint, began, report)


def index(cache: RegisteredCache, shards: Sequence[str] = (WHOLE,), progress: Progress = no_progress) -> int:
    """As `indexer.sync`. A large cache's first index reads every entry, so its audit comes from the same reading."""
    is_first = cache.indexing and cache.store.medium and not (cache.groups.exists() or steps.attached(cache).exists())
    if not is_first or indexer.is_small(cache):
        return indexer.sync(cache, shards, progress)
    began, stamp = timezone.now(), _change_stamp(cache)

    def short_of_the_end(done: int, total: int) -> None:
        """The last rows are written after the reading has ended."""
        progress(min(done, total - 1), total)

    with os_errors.translated(f"index {cache.path}"), indexer.first_load(cache) as add_rows:
        report = auditor.audit(
            source_of(cache), progress=short_of_the_end, hook=auditor.EntryHook(rows.row_of, add_rows)
        )
    indexer.sync(cache)
    _keep(cache, _fingerprint(cache, stamp), began, report)
    progress(report.contents.entries, report.contents.entries)
    return report.contents.entries


def _keep(cache: RegisteredCache, fingerprint: str, began: datetime, report: Report) -> Report:
    drift, report = _drift(report), less_accepted(cache, report)
    kept = report.shortened(KEPT_PER_KIND)
    facts = {"verdict": report.verdict, "drift": drift, "stamps": stamps_of(cache, list(kept.findings)), "error": ""}
    _save(cache, fingerprint, began, report=kept.to_json(), **facts)
    return report


def stamps_of(cache: RegisteredCache, listed: Sequence[Finding]) -> Stamps:
    """The change stamps of the entries and files that these findings are about."""
    if not listed:
        return {}
    stamps: Stamps = {}
    inside = source_of(cache).top + os.sep
    with cache.store.reader() as reader:
        if keys := sorted({each.key for each in listed if each.key}):
            with suppress(OSError):
                stamps |= reader.stamps_of(keys)
        for path in {each.target for each in listed if each.is_about_a_file}:
            # A name from a stranger's archive may lead anywhere, or be no valid path.
            with suppress(OSError, ValueError):
                if (full := os.path.normpath(os.path.join(reader.folder, path))).startswith(inside):
                    stamps[path] = files.stamp_of(full)
    return stamps


def less_accepted(cache: RegisteredCache, report: Report) -> Report:
    """The report, with what admins have accepted listed apart. What has changed since counts again."""
    accepted = {(code, place): sha256 for code, place, sha256 in cache.accepted.values_list("code", "place", "sha256")}
    if not accepted:
        return report
    with cache.store.reader() as reader:

        def is_accepted(finding: Finding) -> bool:
            sha256 = accepted.get((finding.code, finding.target))
            return not finding.is_wrong_digest and (
                (finding.code, "") in accepted or (sha256 is not None and sha256 == sha256_of(reader, finding))
            )

        return report.accepting(is_accepted)


def sha256_of(reader: Reader, finding: Finding) -> str:
    """A hash of the entry or the file that a finding is about, with what it says."""
    content = None
    with suppress(OSError, CacheappError):
        record = reader.find(finding.key) if finding.key else None
        content = (record and record.sha256) or (reader.file_sha256(finding.path) if finding.path else None)
    return hashlib.sha256(repr((content, finding.message)).encode()).hexdigest()


def source_of(cache: RegisteredCache) -> Source:
    """What the cache's audit covers. For an upload, that is all that came with it, other caches aside."""
    cache.store.require_present()
    if not cache.archive_root:
        return Source(cache.name, cache.store.location, [cache.store])
    siblings = RegisteredCache.objects.filter(archive_root=cache.archive_root).exclude(pk=cache.pk)
    top, root = locations.resolve(cache.archive_root), cache.store.location
    return Source(
        cache.name, top if root.startswith(top) else root, [cache.store], passed_over=[each.store for each in siblings]
    )


def last(cache: RegisteredCache, *, with_report: bool = True) -> Audit | None:
    found = Audit.objects.filter(cache=cache)
    return (found if with_report else found.defer("report", "stamps")).first()


def current_digest(cache: RegisteredCache) -> str | None:
    """A small cache's digest now. For a large one, the last audit's, or None if it may have changed since."""
    if indexer.is_small(cache):
        with suppress(CacheappError):
            return cache.store.digest()
    audit = last(cache)
    return audit.report["digest"] if audit and audit.report and audit.fingerprint == fingerprint_of(cache) else None


def covers_freeze(cache: RegisteredCache, audit: Audit | None) -> bool:
    """Whether an audit of a frozen cache was made since the freeze. A list dated in the future counts as old."""
    frozen_at = 0.0
    with suppress(Unavailable):
        if cache.store.medium and (found := cache.store.medium.info(layout.CHECKSUMS)):
            frozen_at = found.modified if found.modified <= time.time() else 0
    return bool(audit and audit.began and audit.began.timestamp() >= frozen_at)


def is_due(cache: RegisteredCache) -> bool:
    """Whether the cache has changed since its last audit, and no audit is running or was cancelled."""
    audit = last(cache, with_report=False)
    return (audit is None or audit.fingerprint != fingerprint_of(cache)) and jobs.state_of(cache, jobs.AUDIT) is None


def refresh(cache: RegisteredCache, *, always: bool = False) -> bool:
    """Audit a small cache now, and in the background a large one that has changed. Returns whether that began."""
    if cache.store.why_missing() or refresh_if_small(cache):
        return False
    if is_due(cache) or (always and jobs.state_of(cache, jobs.AUDIT) != "running"):
        return not wait([jobs.start(lambda: run(cache))], _START_SECONDS).done
    return False


def refresh_if_small(cache: RegisteredCache) -> bool:
    if is_small := indexer.is_small(cache):
        with suppress(CacheappError):
            run(cache)
    return is_small


def fingerprint_of(cache: RegisteredCache) -> str:
    """A hash that changes when a file is added or removed, when the indexer sees one change, and on a freeze."""
    return _fingerprint(cache, _change_stamp(cache))


def _change_stamp(cache: RegisteredCache) -> object:
    with suppress(OSError, CacheappError):
        return cache.store.change_stamp()
    return None


def _fingerprint(cache: RegisteredCache, stamp: object) -> str:
    revision = RegisteredCache.objects.filter(pk=cache.pk).values_list("revision", flat=True).first()
    return hashlib.sha256(repr((revision, stamp)).encode()).hexdigest()


def _save(cache: RegisteredCache, fingerprint: str, began: datetime, *, report: object, **fields: object) -> None:
    with database.write_transaction():
        # Two audits may overlap, and the one that began later has seen more.
        is_overtaken = Audit.objects.filter(cache=cache, began__gt=began, began__lte=timezone.now()).exists()
        if RegisteredCache.objects.filter(pk=cache.pk).exists() and not is_overtaken:
            fields |= {"report": report, "fingerprint": fingerprint, "began": began}
            Audit.objects.update_or_create(cache=cache, defaults=fields)


def _drift(report: Report) -> dict[str, dict[str, object]]:
    """For the banner: how many files were added, changed or removed since the freeze, and the first few."""
    counts: Counter[str] = Counter()
    paths: dict[str, list[str | None]] = {}
    for finding in report.findings.of_kind("drift"):
        kind = _DRIFT_KINDS.get(finding.message, "not understood")
        counts[kind] += 1
        if counts[kind] <= _DRIFT_EXAMPLES:
            paths.setdefault(kind, []).append(finding.path)
    return {kind: {"count": count, "paths": paths[kind]} for kind, count in counts.items()}
