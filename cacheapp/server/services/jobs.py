"""Long changes to a cache: their progress for the pages, and running them behind a page's back.

Each job is safe to run again. A folder's own lock orders the work. A bucket has none, so a job's row stands in.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from django.db import DatabaseError, connection
from django.db.models import QuerySet

from cacheapp.core.errors import CacheappError, Unavailable
from cacheapp.core.progress import Progress
from cacheapp.server.models import Audit, Cache, Job
from cacheapp.server.services import database
from cacheapp.server.services.access import Actor
from cacheapp.server.services.index import syncing
from cacheapp.stores import layout

T = TypeVar("T")

# What ends sooner is reported by the page that asked for it. A small job is slow only on a busy machine.
_QUICK_SECONDS, _SMALL_SECONDS = 1.0, 15.0
SMALL_ENTRIES = 100
_BEAT_SECONDS, STALLED_SECONDS = 0.5, 10
_SHOWN_SECONDS = {"ended": 120, "interrupted": 24 * 60 * 60}

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Tracker:
    also: Progress
    done: int = 0
    total: int = 0
    message: str = ""

    def __call__(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        self.also(done, total)


@dataclass(frozen=True, slots=True)
class Shown:
    job: Job
    state: str
    """`running`, `interrupted` or `ended`."""


def shown(cache: Cache) -> Shown | None:
    job = cache.jobs.order_by("-pk").first()
    if job is None:
        return None
    silent = time.time() - job.heartbeat
    state = "ended" if job.ended else "running" if silent < STALLED_SECONDS else "interrupted"
    return Shown(job, state) if state == "running" or silent < _SHOWN_SECONDS[state] else None


@contextmanager
def beating(row: QuerySet[Job] | QuerySet[Audit], also: Progress) -> Iterator[Tracker]:
    """Keeps a row's progress current. Its heartbeat goes on while the work waits, and stops if the process dies."""
    tracker, over = Tracker(also), threading.Event()

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            with suppress(DatabaseError):
                # A heartbeat of 0 says that the work has ended.
                row.exclude(heartbeat=0).update(done=tracker.done, total=tracker.total, heartbeat=time.time())
            database.rest()
        connection.close()

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield tracker
    finally:
        over.set()


@contextmanager
def tracked(actor: Actor, cache: Cache, kind: str, also: Progress) -> Iterator[Tracker]:
    if not cache.registered:
        yield Tracker(also)
        return
    started = time.monotonic()
    with database.writing():
        if layout.in_bucket(cache.path):
            _refuse_if_busy(cache)
        cache.jobs.all().delete()
        row = Job.objects.filter(pk=cache.jobs.create(kind=kind, actor=actor.name, heartbeat=time.time()).pk)

    def end(message: str, *, failed: bool) -> None:
        with suppress(DatabaseError):
            # Half, so that no job slips between this and the page's own wait.
            if time.monotonic() - started < _QUICK_SECONDS / 2:
                row.delete()
            row.update(ended=True, failed=failed, message=message, heartbeat=time.time())

    with beating(row, also) as tracker:
        try:
            yield tracker
        except CacheappError as error:
            end(str(error), failed=True)
            raise
        end(tracker.message, failed=False)


def in_background(cache: Cache, work: Callable[[], T], *, small_input: bool = True) -> T | None:
    """The result if it comes at once. Otherwise None, and the work goes on."""
    _refuse_if_busy(cache)
    small = small_input and syncing.is_small(cache, SMALL_ENTRIES)
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            if not isinstance(error, CacheappError):
                logger.exception("A job on %s failed", cache.name)
            result.set_exception(error)
        finally:
            connection.close()

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], _SMALL_SECONDS if small else _QUICK_SECONDS).done:
        return None
    with suppress(DatabaseError):
        cache.jobs.filter(ended=True).delete()
    return result.result()


def _refuse_if_busy(cache: Cache) -> None:
    if (current := shown(cache)) and current.state == "running":
        raise Unavailable(f"The {current.job.kind} of {cache.name} is still under way. Wait for it to end.", "busy")
