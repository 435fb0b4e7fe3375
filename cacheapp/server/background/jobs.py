"""The job runner: how long work on a cache shows progress, is cancelled, and reports how it ended.

Work runs inside `tracked`. A command or a REST call waits for it there, and a page or the watcher hands it to a thread.
Every job is safe to run again.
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
from django.db.models import Q

from cacheapp.core.errors import CacheappError, Cancelled, Unavailable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.server import database
from cacheapp.server.models import Job, RegisteredCache

T = TypeVar("T")
INDEX, AUDIT = AUTOMATIC = ("index", "audit")
"""The kinds that the watcher starts. They change no entry, and a cancelled one stays off until it is dismissed."""
VERIFICATION = "verification"
QUICK_SECONDS = 1.0
"""What ends sooner is reported by whoever asked for it."""
_BEAT_SECONDS, _STALLED_SECONDS = 0.5, 10
_SHOWN_SECONDS = {"done": 600, "failed": 600, "cancelled": 600, "interrupted": 24 * 60 * 60}
_DOING = {
    "freeze": "Freezing",
    "prune": "Pruning",
    "removal": "Removing",
    "restore": "Restoring",
    VERIFICATION: "Asking the model",
}
logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class JobStatus:
    job: Job

    @property
    def state(self) -> str:
        job = self.job
        if job.ended:
            return "cancelled" if job.cancelled else "failed" if job.failed else "done"
        return "running" if time.time() - job.heartbeat < _STALLED_SECONDS else "interrupted"

    @property
    def doing(self) -> str:
        return _DOING.get(self.job.kind, f"{self.job.kind.capitalize()}ing")

    @property
    def unit(self) -> str:
        return "call" if self.job.kind == VERIFICATION else "entry"

    @property
    def is_automatic(self) -> bool:
        return self.job.kind in AUTOMATIC

    @property
    def is_shown(self) -> bool:
        if self.is_automatic or self.state == "running":
            return self.state != "interrupted"
        return bool(self.job.skipped) or time.time() - self.job.heartbeat < _SHOWN_SECONDS[self.state]


@dataclass(slots=True)
class Tracker:
    """The progress callback of a running job. The work sets `message` and `batch` to say how it ended."""

    also: Progress
    done: int = 0
    total: int = 0
    message: str = ""
    batch: str | None = None
    skipped: object = None
    row_id: int | None = None
    cancel_requested: bool = False
    stopped: bool = False

    def __call__(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        self.also(done, total)
        if self.cancel_requested:
            self.stopped = True
            raise Cancelled("The job was cancelled.")


def shown(cache: RegisteredCache) -> dict[str, JobStatus]:
    """The jobs that a page should mention, by kind."""
    return {status.job.kind: status for status in map(JobStatus, cache.jobs.order_by("pk")) if status.is_shown}


def state_of(cache: RegisteredCache, kind: str) -> str | None:
    return status.state if (status := shown(cache).get(kind)) else None


def cancel(cache: RegisteredCache, job_id: int) -> None:
    """Ask a job to stop, in whichever process it runs."""
    cache.jobs.filter(pk=job_id, ended=False).update(cancelled=True)


def dismiss(cache: RegisteredCache, job_id: int) -> None:
    """Forget a job that is no longer running."""
    cache.jobs.filter(Q(ended=True) | Q(heartbeat__lte=time.time() - _STALLED_SECONDS), pk=job_id).delete()


def resume(cache: RegisteredCache, kind: str) -> None:
    """Let the watcher start a kind of job again, if it was cancelled."""
    cache.jobs.filter(kind=kind, ended=True).delete()


@contextmanager
def tracked(cache: RegisteredCache, kind: str, actor: str = "", also: Progress = no_progress) -> Iterator[Tracker]:
    """Run the block as a job. If it was cancelled, `Cancelled` is raised, also where the block ends in good order."""
    job, started, over = Tracker(also), time.monotonic(), threading.Event()
    # The watcher indexes every few seconds, and nearly always at once. So that job gets a row only if it lasts.
    if kind != INDEX:
        job.row_id = _create_row(cache, kind, actor)
    threading.Thread(target=_beat, args=(cache, kind, job, over), name="heartbeat", daemon=True).start()
    ending: dict[str, object] = {"heartbeat": time.time() - _STALLED_SECONDS}
    try:
        with suppress(Cancelled):
            yield job
            ending = {"ended": True}
        if job.stopped or "ended" not in ending:
            job.message = f"The {kind} of {cache.name} was cancelled. {job.message}".strip()
            ending = {"ended": True}
            raise Cancelled(job.message)
    except Exception as error:
        job.message = str(error) if isinstance(error, CacheappError) else "The server's terminal has the details."
        ending = {"ended": True, "failed": not job.stopped}
        raise
    finally:
        over.set()
        # Half, so that no job slips between this and a page's own wait.
        is_reported = kind in AUTOMATIC or ("ended" in ending and time.monotonic() - started < QUICK_SECONDS / 2)
        _end_row(job, None if is_reported and not job.stopped else ending)


def start(work: Callable[[], T]) -> Future[T]:
    """Run work on a thread that outlives the request."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            if not isinstance(error, CacheappError):
                logger.exception("A job failed")
            result.set_exception(error)
        finally:
            connection.close()

    threading.Thread(target=run, daemon=True).start()
    return result


def in_background(cache: RegisteredCache, change: Callable[[], T], seconds: float) -> T | None:
    """Start a change, and return its result if that comes within `seconds`. Otherwise it goes on."""
    _refuse_if_busy(cache)
    result = start(change)
    if not wait([result], seconds).done:
        return None
    with suppress(DatabaseError):
        cache.jobs.filter(ended=True, cancelled=False).delete()
    return None if isinstance(result.exception(), Cancelled) else result.result()


def _create_row(cache: RegisteredCache, kind: str, actor: str) -> int | None:
    """None if the cache has been unregistered."""
    with database.write_transaction():
        if not RegisteredCache.objects.filter(pk=cache.pk).exists():
            return None
        if kind not in AUTOMATIC:
            if not cache.store.is_on_disk:
                # The rows stand in for the lock that would order the changes.
                _refuse_if_busy(cache)
            cache.jobs.exclude(kind__in=AUTOMATIC).filter(ended=True).delete()
        cache.jobs.filter(kind=kind).delete()
        return cache.jobs.create(kind=kind, actor=actor, heartbeat=time.time()).pk


def _beat(cache: RegisteredCache, kind: str, job: Tracker, over: threading.Event) -> None:
    """Save the progress and notice a request to cancel. This goes on while the work waits."""
    while not over.wait(_BEAT_SECONDS):
        with suppress(DatabaseError):
            if job.row_id is None and job.total:
                job.row_id = _create_row(cache, kind, "")
                if over.is_set():
                    _end_row(job, None)
            if job.row_id is not None:
                row = Job.objects.filter(pk=job.row_id, ended=False)
                row.update(done=job.done, total=job.total, heartbeat=time.time())
                job.cancel_requested = row.filter(cancelled=True).exists()
        database.release_connection()
    connection.close()


def _end_row(job: Tracker, ending: dict[str, object] | None) -> None:
    if job.row_id is not None:
        row = Job.objects.filter(pk=job.row_id)
        result: dict[str, object] = {
            "cancelled": job.stopped,
            "message": job.message,
            "batch": job.batch or "",
            "heartbeat": time.time(),
        }
        result["skipped"] = job.skipped
        with suppress(DatabaseError):
            if ending is None:
                row.delete()
            else:
                row.update(**result | ending)


def _refuse_if_busy(cache: RegisteredCache) -> None:
    for kind, status in shown(cache).items():
        if status.state == "running" and not status.is_automatic:
            raise Unavailable(f"The {kind} of {cache.name} is still under way. Wait for it to end.", "busy")
