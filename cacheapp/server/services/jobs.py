"""Long changes to a cache: their progress for the pages, and running them behind a page's back.

A job's row only reports. The cache's own lock orders the work, and each job is safe to run again.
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

from cacheapp.core.errors import CacheappError, Unavailable
from cacheapp.core.progress import Progress
from cacheapp.server.models import Cache, Job
from cacheapp.server.services import database
from cacheapp.server.services.access import Actor

T = TypeVar("T")

QUICK_SECONDS = 1.0
"""What ends sooner is reported by the page that asked for it."""

_BEAT_SECONDS, _STALLED_SECONDS = 0.5, 10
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
    state = "ended" if job.ended else "running" if silent < _STALLED_SECONDS else "interrupted"
    return Shown(job, state) if state == "running" or silent < _SHOWN_SECONDS[state] else None


@contextmanager
def tracked(actor: Actor, cache: Cache, kind: str, also: Progress) -> Iterator[Tracker]:
    tracker, started, over = Tracker(also), time.monotonic(), threading.Event()
    if not cache.registered:
        yield tracker
        return
    cache.jobs.all().delete()
    row = Job.objects.filter(pk=cache.jobs.create(kind=kind, actor=actor.name, heartbeat=time.time()).pk)

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            with suppress(DatabaseError):
                row.update(done=tracker.done, total=tracker.total, heartbeat=time.time())
            database.rest()
        connection.close()

    def end(message: str, *, failed: bool) -> None:
        with suppress(DatabaseError):
            # Half, so that no job slips between this and the page's own wait.
            if time.monotonic() - started < QUICK_SECONDS / 2:
                row.delete()
            row.update(ended=True, failed=failed, message=message, heartbeat=time.time())

    threading.Thread(target=beat, name=f"{kind} {cache.name}", daemon=True).start()
    try:
        yield tracker
    except CacheappError as error:
        end(str(error), failed=True)
        raise
    else:
        end(tracker.message, failed=False)
    finally:
        over.set()


def in_background(cache: Cache, work: Callable[[], T]) -> T | None:
    """The result if it comes at once. Otherwise None, and the work goes on."""
    if (current := shown(cache)) and current.state == "running":
        raise Unavailable(f"A {current.job.kind} of {cache.name} is under way. Wait for it to end.", "busy")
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
    return result.result() if wait([result], QUICK_SECONDS).done else None
