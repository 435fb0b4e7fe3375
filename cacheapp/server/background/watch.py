"""Keeps one registered cache's index, usage counts, size and audit current, and applies its standing limit."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from django.db import DatabaseError

from cacheapp.core.errors import CacheappError, Cancelled
from cacheapp.runs import upkeep
from cacheapp.server import database, run_records
from cacheapp.server.background import audits, jobs
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import history, sizes, usage
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.reader import WHOLE
from cacheapp.system.parallel import WORTH_PROCESSES

POLL_SECONDS = 2.0
_ACTIVE_SECONDS = 120
# A file rewritten in place leaves its folder's time alone. A slow round of all files finds those.
_ROUND_SECONDS = 0.005
_AUDIT_SHARE, _MEASURE_SHARE = 0.05, 0.02
# A cache that can only be listed whole is listed less often, the longer that takes.
_LISTING_SHARE, _LONGEST_PAUSE = 0.25, 300
# Looking at one usage report takes about a two-hundredth of this.
_SECONDS_PER_REPORT = 0.002
_TIDY_SECONDS = 60 * 60

Announce = Callable[[str, int, int], None]
"""Told a cache's name, how many of its entries are indexed, and how many are to be."""

# A first index or an audit holds a database connection throughout, so they take turns.
# A small cache waits for no large one.
_SMALL_TURNS, _LARGE_TURNS = threading.Semaphore(4), threading.Semaphore(2)

logger = logging.getLogger(__name__)


class Watch:
    """Times are those of `time.monotonic`. One thread visits it at a time."""

    def __init__(self, pk: int, sweep: Callable[[RegisteredCache], bool], announce: Announce) -> None:
        self._pk, self._sweep, self._announce = pk, sweep, announce
        self.busy, self.ended = threading.Lock(), threading.Event()
        self.settings: object = None
        """What the database says of the cache. A change calls for a look."""
        self.next_glance = self.glance_seconds = self.last_look = 0.0
        self._store: FileStore | None = None
        self._settings_seen: object = None
        self._signs: object = None
        self._last_change = -math.inf
        self._next_look = 0.0
        self._seen: dict[str, int | None] = {}
        self._settled: dict[str, int | None] = {}
        self._reports: dict[str, int] = {}
        self._round: list[str] = []
        self._round_credit = 0.0
        self._pause = POLL_SECONDS
        self._next_audit = self._next_reports = self._next_tidy = self._next_measure = self._next_sweep = 0.0
        self._measured: object = None
        self._rule: object = None
        self._audit: Future[None] | None = None
        self._last_error = ""

    def wants_look(self, now: float) -> bool:
        return now >= self._next_look or self.settings != self._settings_seen

    def visit(self, idle_pause: float, *, always: bool = False) -> None:
        """Glance at the cache, and look at it if there is a reason to."""
        if self.ended.is_set() or not self.busy.acquire(blocking=False):
            return
        try:
            now = time.monotonic()
            if (now >= self.next_glance and self._has_changed()) or always or self.wants_look(now):
                self._look_and_report()
            now = time.monotonic()
            self.next_glance = now + max(self._pause, 0 if now - self._last_change < _ACTIVE_SECONDS else idle_pause)
        finally:
            self.busy.release()

    def _has_changed(self) -> bool:
        began, earlier = time.thread_time(), self._signs
        try:
            self._signs = self._store and (
                self._store.change_stamp(),
                self._store.usage and self._store.usage.mark(),
            )
        except (CacheappError, OSError) as error:
            self._signs = str(error)
        if self._store and self._store.is_on_disk:
            self.glance_seconds = time.thread_time() - began
        if earlier is not None and earlier != self._signs:
            self._last_change = time.monotonic()
        return earlier != self._signs

    def _look_and_report(self) -> None:
        self._settings_seen, self._next_look, readable = self.settings, math.inf, False
        try:
            if cache := RegisteredCache.objects.filter(pk=self._pk).first():
                self._store = cache.store
                if not cache.store.why_missing():
                    self._look(cache)
                    readable = True
                    self._measure_and_sweep(cache)
                    self._tidy_if_due(cache)
            self._last_error = ""
        except Cancelled:
            pass
        except Exception as error:
            self._report(error)
            self._look_in(self._pause)
        if database.is_postgres() and not readable:
            # Another node may have the disk or the credentials that this one lacks.
            self.ended.set()
        database.release_connection()
        self.last_look = time.monotonic()

    def _look_in(self, seconds: float) -> None:
        self._next_look = min(self._next_look, time.monotonic() + max(seconds, 1))

    def _is_time(self, moment: float) -> bool:
        """Whether a moment has come. If not, there will be a look when it has."""
        if (wait := moment - time.monotonic()) > 0:
            self._look_in(wait)
        return wait <= 0

    def _look(self, cache: RegisteredCache) -> None:
        self._count_reports(cache)
        if jobs.state_of(cache, jobs.INDEX) == "cancelled":
            return
        with cache.store.reader() as reader:
            stamps = reader.marks()
        self._pause = max(POLL_SECONDS, reader.pause)
        if not (self._seen or cache.indexing):
            # After a restart, one poll's wait spares reading every shard twice.
            self._seen = stamps
            self._look_in(self._pause)
            return
        moved = {shard for shard, stamp in stamps.items() if self._settled.get(shard, 0) != stamp}
        changed = sorted(moved | indexer.due_shards(cache))
        if changed or cache.indexing or cache.index_error:
            started, first = time.monotonic(), cache.indexing
            with (
                self._turn(cache) if first else nullcontext(),
                jobs.tracked(cache, jobs.INDEX, also=partial(self._progress, cache)) as job,
            ):
                indexer.sync(cache, changed, job)
            if WHOLE in stamps and not first:
                self._pause = max(self._pause, min((time.monotonic() - started) / _LISTING_SHARE, _LONGEST_PAUSE))
        # A second change within one tick of the file system's clock leaves the time as it was.
        # So a shard is read again until its time has stood still for a whole poll.
        self._settled = {
            shard: stamp for shard, stamp in stamps.items() if stamp is None or self._seen.get(shard, 0) == stamp
        }
        self._seen = stamps
        if self._settled != stamps:
            self._look_in(self._pause)
        if (recheck := indexer.next_recheck(cache)) is not None:
            self._look_in(max(recheck - time.time(), self._pause))
        if WHOLE not in changed:
            self._continue_round(cache)
        self._audit_if_due(cache)

    def _count_reports(self, cache: RegisteredCache) -> None:
        if self._is_time(self._next_reports):
            usage.collect(cache, self._reports)
            self._next_reports = time.monotonic() + len(self._reports) * _SECONDS_PER_REPORT

    def _measure_and_sweep(self, cache: RegisteredCache) -> None:
        """After a change, or when entries may have come of age, but never for more than a small share of the time."""
        rule = cache.limit
        state = audits.fingerprint_of(cache), rule, cache.trusted, cache.sweep_error == ""
        if self._measured and rule != self._rule:
            self._next_measure = 0
        self._rule = rule
        if (state != self._measured or (rule and self._is_time(self._next_sweep))) and self._is_time(
            self._next_measure
        ):
            started = time.monotonic()
            waits_for_a_run = self._sweep(cache)
            sizes.measure(cache)
            self._measured, now = state, time.monotonic()
            self._next_measure = now + (now - started) / _MEASURE_SHARE
            if rule:
                ages = [age / 10 for age in (rule.older_than, rule.unused_for) if age is not None]
                self._next_sweep = now + min([*ages, POLL_SECONDS if waits_for_a_run else _TIDY_SECONDS])
                self._look_in(self._next_sweep - now)

    def _tidy_if_due(self, cache: RegisteredCache) -> None:
        if not self._is_time(self._next_tidy):
            return
        self._next_tidy = time.monotonic() + _TIDY_SECONDS
        self._look_in(_TIDY_SECONDS)
        history.trim(cache)
        run_records.IndexedRunLog(cache).drop_deleted()
        if cache.trusted and cache.store.can.remove and (not cache.store.is_on_disk or os.access(cache.path, os.W_OK)):
            cache.store.expire_trash()
            run_records.pinned(cache)  # This moves any pin that is still in the database into the cache.
            if not cache.store.frozen:
                upkeep.drop_unnamed_versions(cache.store)
            usage.trim(cache, self._reports)

    @contextmanager
    def _turn(self, cache: RegisteredCache) -> Iterator[None]:
        database.release_connection()
        with _SMALL_TURNS if indexer.is_small(cache, WORTH_PROCESSES) else _LARGE_TURNS:
            self._check_stop()
            yield

    def _continue_round(self, cache: RegisteredCache) -> None:
        self._round_credit = min(self._round_credit, 0) + _ROUND_SECONDS
        self._round = self._round or [shard for shard, stamp in self._seen.items() if stamp is not None]
        while self._round and self._round_credit > 0:
            started = time.monotonic()
            indexer.sync(cache, [self._round.pop()])
            self._round_credit -= time.monotonic() - started

    def _audit_if_due(self, cache: RegisteredCache) -> None:
        if self._audit is not None and not self._audit.done():
            self._look_in(POLL_SECONDS)
        elif audits.is_due(cache) and self._is_time(self._next_audit):
            self._audit = jobs.start(partial(self._run_audit, cache))

    def _run_audit(self, cache: RegisteredCache) -> None:
        with self._turn(cache):
            started = time.monotonic()
            try:
                if audits.is_due(cache):
                    audits.run(cache, lambda done, total: self._check_stop())
            except DatabaseError as error:
                self._report(error)
            finally:
                self._next_audit = time.monotonic() + (time.monotonic() - started) / _AUDIT_SHARE

    def _progress(self, cache: RegisteredCache, done: int, total: int) -> None:
        self._check_stop()
        self._announce(cache.name, done, total)

    def _check_stop(self) -> None:
        if self.ended.is_set():
            raise Cancelled("The server is stopping.")

    def _report(self, error: Exception) -> None:
        """Log a failure once, and keep trying: a disk may come back, or gain space."""
        if str(error) == self._last_error or self.ended.is_set():
            return
        self._last_error, is_news = str(error), True
        with suppress(DatabaseError):
            row = RegisteredCache.objects.filter(pk=self._pk).exclude(index_error=str(error))
            is_news = bool(row.update(index_error=str(error)))
        if is_news:
            expected = isinstance(error, CacheappError | OSError | DatabaseError)
            logger.warning("The index is behind: %s", error, exc_info=not expected)
