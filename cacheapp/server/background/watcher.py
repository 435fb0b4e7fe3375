"""Keeps the index, the usage counts and the audit of every registered cache current while the server runs.

It polls, because change notices do not cross network file systems. Adding, removing or
renaming a file changes its folder's time, so an idle look costs one `stat` for each shard.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from django.db import DatabaseError, Error, connection

from cacheapp.core.errors import CacheappError, Cancelled
from cacheapp.server import database
from cacheapp.server.background import audits, jobs
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import history, usage
from cacheapp.stores.reader import WHOLE
from cacheapp.system.parallel import WORTH_PROCESSES

POLL_SECONDS = 2.0

# A file rewritten in place leaves its folder's time alone. A slow round of all files finds those.
_ROUND_SHARE = 0.005
_AUDIT_SHARE = 0.05
# A cache that can only be listed whole is listed less often, the longer that takes.
_LISTING_SHARE, _LONGEST_PAUSE = 0.25, 300
# Looking at one usage report takes about a two-hundredth of this.
_SECONDS_PER_REPORT = 0.002
_TIDY_SECONDS = 60 * 60
_HANDOVER_SECONDS = 3

Announce = Callable[[str, int, int], None]
"""Told a cache's name, how many of its entries are indexed, and how many are to be."""

# A first index or an audit holds a database connection throughout, so they take turns.
# A small cache waits for no large one.
_SMALL_TURNS, _LARGE_TURNS = threading.Semaphore(4), threading.Semaphore(2)

logger = logging.getLogger(__name__)


class Watcher:
    """One thread for each cache, so that a large or unreachable one delays no other.

    Of several nodes, the first to claim a cache watches it. Another takes over when its connection ends,
    or when it cannot read the cache.
    """

    def __init__(self, announce: Announce = lambda name, done, total: None) -> None:
        self._announce = announce
        self._stop = threading.Event()
        self._watches: dict[int, _Watch] = {}
        self._given_up: dict[int, float] = {}

    def start(self) -> None:
        threading.Thread(target=self._supervise, name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + 3
        for watch in list(self._watches.values()):
            watch.ended.set()
        for watch in list(self._watches.values()):
            watch.thread.join(max(0, deadline - time.monotonic()))

    def _supervise(self) -> None:
        failing = False
        while not self._stop.is_set():
            try:
                self._claim_caches()
                failing = False
            except Error as error:
                if not failing:
                    logger.warning("The list of caches cannot be read: %s", error)
                failing = True
                # The claims have gone with the connection.
                while self._watches:
                    self._watches.popitem()[1].ended.set()
                database.release_connection()
            self._stop.wait(POLL_SECONDS / 2)
        connection.close()

    def _claim_caches(self) -> None:
        for pk in [pk for pk, watch in self._watches.items() if not watch.thread.is_alive()]:
            del self._watches[pk]
            database.advisory_unlock(database.WATCHING, pk)
            self._given_up[pk] = time.monotonic() + _HANDOVER_SECONDS
        self._given_up = {pk: until for pk, until in self._given_up.items() if time.monotonic() < until}
        for pk in (
            set(RegisteredCache.objects.values_list("pk", flat=True)) - self._watches.keys() - self._given_up.keys()
        ):
            if database.try_advisory_lock(database.WATCHING, pk):
                self._watches[pk] = _Watch(pk, self._announce)


class _Watch:
    def __init__(self, pk: int, announce: Announce) -> None:
        self._pk, self._announce, self.ended = pk, announce, threading.Event()
        self._seen: dict[str, int | None] = {}
        self._settled: dict[str, int | None] = {}
        self._reports: dict[str, int] = {}
        self._round: list[str] = []
        self._round_credit = 0.0
        self._pause = POLL_SECONDS
        self._next_audit = self._next_reports = self._next_tidy = 0.0
        self._audit: Future[None] | None = None
        self._last_error = ""
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self.ended.is_set():
            readable = False
            try:
                cache = RegisteredCache.objects.filter(pk=self._pk).first()
                if cache is None:
                    break
                if not cache.store.why_missing():
                    self._look(cache)
                    readable = True
                    self._tidy_if_due(cache)
                self._last_error = ""
            except Cancelled:
                pass
            except Exception as error:
                self._report(error)
            if database.is_postgres() and not readable:
                # Another node may have the disk or the credentials that this one lacks.
                self.ended.set()
            database.release_connection()
            self.ended.wait(self._pause)
            self._pause = POLL_SECONDS
        connection.close()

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
        self._settled = {shard: stamp for shard, stamp in stamps.items() if self._seen.get(shard, 0) == stamp}
        self._seen = stamps
        if WHOLE not in changed:
            self._continue_round(cache)
        self._audit_if_due(cache)

    def _count_reports(self, cache: RegisteredCache) -> None:
        if time.monotonic() >= self._next_reports:
            usage.collect(cache, self._reports)
            self._next_reports = time.monotonic() + len(self._reports) * _SECONDS_PER_REPORT

    def _tidy_if_due(self, cache: RegisteredCache) -> None:
        if time.monotonic() < self._next_tidy:
            return
        self._next_tidy = time.monotonic() + _TIDY_SECONDS
        history.trim(cache)
        if cache.trusted and cache.store.can.remove and (not cache.store.has_lock or os.access(cache.path, os.W_OK)):
            cache.store.expire_trash()
            usage.trim(cache, self._reports)

    @contextmanager
    def _turn(self, cache: RegisteredCache) -> Iterator[None]:
        database.release_connection()
        with _SMALL_TURNS if indexer.is_small(cache, WORTH_PROCESSES) else _LARGE_TURNS:
            self._check_stop()
            yield

    def _continue_round(self, cache: RegisteredCache) -> None:
        self._round_credit = min(self._round_credit, 0) + _ROUND_SHARE * POLL_SECONDS
        self._round = self._round or [shard for shard, stamp in self._seen.items() if stamp is not None]
        while self._round and self._round_credit > 0:
            started = time.monotonic()
            indexer.sync(cache, [self._round.pop()])
            self._round_credit -= time.monotonic() - started

    def _audit_if_due(self, cache: RegisteredCache) -> None:
        busy = self._audit is not None and not self._audit.done()
        if busy or time.monotonic() < self._next_audit:
            return
        if audits.is_due(cache):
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
