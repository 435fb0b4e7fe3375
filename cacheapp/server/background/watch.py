"""Keeps one registered cache's index, usage counts, size and audit current, and applies its standing limit."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial

from django.db import DatabaseError

from cacheapp.core.errors import CacheappError, Cancelled
from cacheapp.runs import upkeep
from cacheapp.server import database, old_pins
from cacheapp.server.background import audits, jobs
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import history, usage
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.reader import WHOLE
from cacheapp.system.parallel import WORTH_PROCESSES

POLL_SECONDS = 2.0
_ACTIVE_SECONDS = 120
# A file rewritten in place leaves its folder's time alone. A slow round of all files finds those.
_ROUND_SECONDS = 0.005
# Indexing leaves most of the time to the writes that it follows. A listing of a whole cache may rest longer.
_INDEX_SHARE, _LONGEST_REST, _LONGEST_PAUSE = 0.2, 10, 300
_TIDY_SECONDS = 60 * 60

Announce = Callable[[str, int, int], None]
"""Told a cache's name, how many of its entries are indexed, and how many are to be."""

# A first index or an audit holds a database connection throughout, so they take turns.
# A small cache waits for no large one.
_SMALL_TURNS, _LARGE_TURNS = threading.Semaphore(4), threading.Semaphore(2)

logger = logging.getLogger(__name__)


class Task(Enum):
    """The kinds of work on a cache, in the order in which they run."""

    POLL = auto()
    COUNT_REPORTS = auto()
    INDEX = auto()
    AUDIT = auto()
    SWEEP = auto()
    TIDY = auto()


# After it has run, such a task rests until it has had no more than this share of the time.
_SHARES = {Task.COUNT_REPORTS: 0.02, Task.SWEEP: 0.02, Task.AUDIT: 0.05}
_SHORT_TASK = 2


class Watch:
    """A queue of tasks, each with the `time.monotonic` at which it is due. One thread runs them at a time."""

    def __init__(self, pk: int, sweep: Callable[[RegisteredCache], bool], announce: Announce) -> None:
        self._pk, self._apply_limit, self._announce = pk, sweep, announce
        self.busy, self.ended = threading.Lock(), threading.Event()
        self.poll_seconds = self.last_refresh = 0.0
        self._due, self._rests_until = dict.fromkeys(Task, 0.0), dict.fromkeys(Task, 0.0)
        self._store: FileStore | None = None
        self._settings: object = None
        self._signs: object = None
        self._last_change = -math.inf
        self._seen: dict[str, int | None] = {}
        self._settled: dict[str, int | None] = {}
        self._reports: dict[str, int] = {}
        self._round: list[str] = []
        self._round_credit = 0.0
        self._pause = POLL_SECONDS
        self._measured: object = None
        self._next_sweep = math.inf
        self._audit: Future[None] | None = None
        self._last_error = ""

    @property
    def next_due(self) -> float:
        return min(self._due.values())

    def schedule(self, task: Task, delay: float = 0) -> None:
        self._due[task] = min(self._due[task], max(time.monotonic() + delay, self._rests_until[task]))

    def refresh(self, delay: float = 0) -> None:
        """Schedule all that a change of the cache calls for."""
        for task in (Task.COUNT_REPORTS, Task.INDEX, Task.SWEEP):
            self.schedule(task, delay)

    def note_settings(self, settings: object) -> None:
        """Take what the database says of the cache. A new limit is applied at once."""
        if settings != self._settings:
            self._settings, self._rests_until[Task.SWEEP] = settings, 0
            self.refresh()

    def run_due(self, idle_pause: float) -> None:
        if self.ended.is_set() or not self.busy.acquire(blocking=False):
            return
        try:
            if self._due[Task.POLL] <= time.monotonic():
                self._due[Task.POLL] = math.inf
                self._poll()
            if self.next_due <= time.monotonic():
                self._run_tasks()
        finally:
            is_active = time.monotonic() - self._last_change < _ACTIVE_SECONDS
            self.schedule(Task.POLL, max(self._pause, 0 if is_active else idle_pause))
            self.busy.release()

    def _poll(self) -> None:
        """Look for signs of a change, which takes no query."""
        began, earlier, store = time.thread_time(), self._signs, self._store
        try:
            self._signs = store and (store.change_stamp(), store.usage and store.usage.change_stamp())
        except (CacheappError, OSError) as error:
            self._signs = str(error)
        if store and store.is_on_disk:
            self.poll_seconds = time.thread_time() - began
        if earlier != self._signs:
            self._last_change = self._last_change if earlier is None else time.monotonic()
            self.refresh()

    def _run_tasks(self) -> None:
        work = {
            Task.COUNT_REPORTS: partial(usage.collect, seen=self._reports),
            Task.INDEX: self._index,
            Task.AUDIT: self._start_audit,
            Task.SWEEP: self._sweep,
            Task.TIDY: self._tidy,
        }
        is_readable, retry = False, _TIDY_SECONDS
        try:
            if cache := RegisteredCache.objects.filter(pk=self._pk).first():
                self._store = cache.store
            for task in work if cache and not cache.store.why_missing() else ():
                if self._due[task] <= (began := time.monotonic()):
                    self._due[task] = math.inf
                    work[task](cache)  # type: ignore[operator]
                    self._rest(task, began)
                is_readable |= task is Task.INDEX
            self._last_error, retry = "", 0 if is_readable else retry
        except Cancelled:
            retry = 0
        except Exception as error:
            self._report(error)
            self.refresh(retry := math.ceil(self._pause))
        # What could not run waits. A poll notices when a missing cache is back.
        now = time.monotonic()
        self._due |= {task: now + retry for task in work if self._due[task] <= now}
        if database.is_postgres() and not is_readable:
            # Another node may have the disk or the credentials that this one lacks.
            self.ended.set()
        database.release_connection()
        self.last_refresh = time.monotonic()

    def _rest(self, task: Task, began: float) -> None:
        if task in _SHARES:
            # A short task may only have waited for a busy machine, which is no reason for a long rest.
            taken = time.monotonic() - began
            rest = taken / _SHARES[task] if taken > _SHORT_TASK else min(taken / _SHARES[task], _LONGEST_REST)
            self._rests_until[task] = max(self._rests_until[task], began + rest)
            self._due[task] = max(self._due[task], self._rests_until[task])

    def _index(self, cache: RegisteredCache) -> None:
        if jobs.state_of(cache, jobs.INDEX) == "cancelled":
            return
        with cache.store.reader() as reader:
            stamps = reader.change_stamps()
        self._pause = max(POLL_SECONDS, reader.pause)
        if not (self._seen or cache.indexing):
            # After a restart, one poll's wait spares reading every shard twice.
            self._seen = stamps
            self.schedule(Task.INDEX, self._pause)
            return
        moved = {shard for shard, stamp in stamps.items() if self._settled.get(shard, 0) != stamp}
        changed = sorted(moved | indexer.due_shards(cache))
        if changed or cache.indexing or cache.index_error:
            started, first = time.monotonic(), cache.indexing
            with (
                self._turn(cache) if first else nullcontext(),
                jobs.tracked(cache, jobs.INDEX, also=partial(self._progress, cache)) as job,
            ):
                audits.index(cache, changed, job)
            rest = 0 if first else (time.monotonic() - started) / _INDEX_SHARE
            self._pause = max(self._pause, min(rest, _LONGEST_PAUSE if WHOLE in stamps else _LONGEST_REST))
        # A second change within one tick of the file system's clock leaves the time as it was.
        # So a shard is read again until its time has stood still for a whole poll.
        self._settled = {
            shard: stamp for shard, stamp in stamps.items() if stamp is None or self._seen.get(shard, 0) == stamp
        }
        self._seen = stamps
        if self._settled != stamps:
            self.schedule(Task.INDEX, self._pause)
        if (recheck := indexer.next_recheck(cache)) is not None:
            self.schedule(Task.INDEX, max(recheck - time.time(), self._pause))
        if WHOLE not in changed:
            self._continue_round(cache)
        if cache.store.frozen and not audits.covers_freeze(cache, audits.last(cache, with_report=False)):
            # The first check after a freeze does not wait for the last audit's rest to end.
            self._rests_until[Task.AUDIT] = 0
        self.schedule(Task.AUDIT)
        self.schedule(Task.SWEEP)

    def _continue_round(self, cache: RegisteredCache) -> None:
        self._round_credit = min(self._round_credit, 0) + _ROUND_SECONDS
        self._round = self._round or [shard for shard, stamp in self._seen.items() if stamp is not None]
        while self._round and self._round_credit > 0:
            started = time.monotonic()
            indexer.sync(cache, [self._round.pop()])
            self._round_credit -= time.monotonic() - started

    def _start_audit(self, cache: RegisteredCache) -> None:
        if self._audit is not None and not self._audit.done():
            self.schedule(Task.AUDIT, POLL_SECONDS)
        elif audits.is_due(cache):
            self._audit = jobs.start(partial(self._run_audit, cache))

    def _run_audit(self, cache: RegisteredCache) -> None:
        with self._turn(cache):
            began = time.monotonic()
            try:
                if audits.is_due(cache):
                    audits.run(cache, lambda done, total: self._check_stop())
            except DatabaseError as error:
                self._report(error)
            finally:
                self._rest(Task.AUDIT, began)

    def _sweep(self, cache: RegisteredCache) -> None:
        """Measure the cache and apply its limit: after a change, or when entries may have come of age."""
        rule = cache.limit
        state = audits.fingerprint_of(cache), rule, cache.trusted, cache.sweep_error == ""
        if state != self._measured or time.monotonic() >= self._next_sweep:
            waits_for_a_run = self._apply_limit(cache)
            history.measure(cache)
            ages = [age / 10 for age in (rule.older_than, rule.unused_for) if age is not None] if rule else []
            pause = min([*ages, POLL_SECONDS if waits_for_a_run else _TIDY_SECONDS])
            self._measured, self._next_sweep = state, time.monotonic() + pause if rule else math.inf
        self.schedule(Task.SWEEP, max(1, self._next_sweep - time.monotonic()))

    def _tidy(self, cache: RegisteredCache) -> None:
        self.schedule(Task.TIDY, _TIDY_SECONDS)
        history.trim(cache)
        IndexedRunLog(cache).drop_deleted()
        if cache.trusted and cache.store.can.remove and (not cache.store.is_on_disk or os.access(cache.path, os.W_OK)):
            cache.store.expire_trash()
            with suppress(CacheappError):
                old_pins.move(cache)
            if not cache.store.frozen:
                upkeep.drop_unnamed_versions(cache.store)
            usage.trim(cache, self._reports)

    @contextmanager
    def _turn(self, cache: RegisteredCache) -> Iterator[None]:
        database.release_connection()
        with _SMALL_TURNS if indexer.is_small(cache, WORTH_PROCESSES) else _LARGE_TURNS:
            self._check_stop()
            yield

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
