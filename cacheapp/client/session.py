"""What the copies of one cache share within a process: its store, counters, warnings and calls in flight."""

import atexit
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from cacheapp.client.single_flight import Flights
from cacheapp.core.counts import Counts
from cacheapp.core.errors import BadInput, CacheappError, Frozen, NotStorable, is_fatal
from cacheapp.core.lookup import CacheEvent, Outcome, describe
from cacheapp.stores.base import Store
from cacheapp.stores.counted import CountedStore
from cacheapp.stores.usage import UsageReports

if TYPE_CHECKING:
    from cacheapp.runs.active import ActiveRun
    from cacheapp.runs.explainer import Explainer
    from cacheapp.runs.record import RunCall, RunRecord
    from cacheapp.runs.scanning import ScannedIndex

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CacheWarning(UserWarning):
    """The cache could not do its part. The model call went ahead without it."""


class LegacyKeyWarning(CacheWarning):
    """A reply came from under a legacy key, whose 64-bit hash protects less against collisions."""


def warn(message: str, category: type[Warning] = CacheWarning) -> None:
    """Warn, naming the line in the user's program rather than one of ours."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


_REPORT_SECONDS, _EXPLAINING_SECONDS = 1.0, 10.0

_sessions: "WeakValueDictionary[str, Session]" = WeakValueDictionary()
# A worker unpickles the cache anew for each task. Holding it here gives all those tasks one session.
_adopted: "list[Session]" = []
_forked = False
logger = logging.getLogger("cacheapp")
_draws: ContextVar[Mapping[str, int]] = ContextVar("cacheapp_draws", default=MappingProxyType({}))


@dataclass(frozen=True, slots=True)
class Mode:
    """Which of reading and writing a cache does."""

    read: bool
    write: bool
    offline: bool
    keep_prompts: bool


class Session:
    def __init__(
        self, store: Store | None, mode: Mode, report_to: UsageReports | None = None, name: str | None = None
    ) -> None:
        """`store` is None for a cache that is switched off."""
        self.store, self.mode = store, mode
        self._deferred: CacheappError | None = None
        self.run: ActiveRun | None = None
        self._left_a_run = False
        self._report_to = report_to
        self._name = name or os.urandom(16).hex()
        self._start()
        _sessions[self._name] = self
        if store and store.team:
            store.report_to(self._warn_of)

    def _start(self) -> None:
        self.flights = Flights()
        self._left_a_run, self.run = self._left_a_run or self.run is not None, None
        self._requests: ScannedIndex | None = None
        self._explaining_seconds = 0.0
        self._lock = threading.Lock()
        self._report_lock = threading.Lock()
        self._warned: set[str] = set()
        self._report_name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}-{os.urandom(4).hex()}"
        # The report's totals only ever grow. A clear moves the mark that `counts` starts from.
        self._totals = Counts()
        self._at_clear = Counts()
        self._counted_by_team = Counts()
        self._unreported = False
        # A pool ends its workers with no chance to report, so a worker reports as it goes.
        multiprocessing = sys.modules.get("multiprocessing")
        self._in_worker = _forked or bool(multiprocessing and multiprocessing.current_process().name != "MainProcess")

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self._name, self.store, self.mode, self._report_to, self.run is not None)

    def __deepcopy__(self, memo: object) -> "Session":
        return self

    @property
    def draw(self) -> int | None:
        """The draw that a `draw` block names."""
        return _draws.get().get(self._name)

    @contextmanager
    def drawing(self, index: int) -> Iterator[None]:
        token = _draws.set({**_draws.get(), self._name: index})
        try:
            yield
        finally:
            _draws.reset(token)

    def counts(self) -> Counts:
        with self._lock:
            return self._totals.since(self._at_clear)

    def counted(self, *, defer: bool = True) -> CountedStore:
        """The store, with its events counted here.

        A wrong token or an unknown cache, met while storing, is raised at once. With `defer` it waits for the
        next call, so that it cannot keep a reply that is paid for from the caller.
        """
        assert self.store is not None
        if self._left_a_run:
            advice = "Identical requests here are one draw. `cacheapp run` covers every process."
            self._warn_once("left-run", f"cache.run() does not reach into another process. {advice}")
        record, run = self._record if defer else self._record_or_raise, self.run
        return CountedStore(self.store, record, self.keeps_prompts, as_seen=run is not None)

    @property
    def keeps_prompts(self) -> bool:
        run = self.run
        return run.keep_prompts if run else self.mode.keep_prompts

    def begin_run(self, run: "ActiveRun") -> None:
        """Make every call from now on part of a run, and record it if the cache may be written."""
        from cacheapp.runs.log import log_of
        from cacheapp.runs.recorder import Recorder

        with self._lock:
            if self.run is not None:
                raise BadInput("A run is already under way on this cache. Runs do not nest.")
            self.run = run
        try:
            if self.store and self.mode.write and (log := log_of(self.store)) and not self.store.frozen:
                run.recorder = Recorder(log, run.header, self._warn_unrecorded)
                run.recorder.start()
        except CacheappError as error:
            if is_fatal(error):
                self.run = None
                raise
            self._warn_of(error)

    def end_run(self, run: "ActiveRun", exit_status: int) -> "RunRecord":
        """Finish the run's record, and give the team's cache a copy."""
        from cacheapp.runs.log import copy_record

        record = run.finish(exit_status)
        self.report()
        if self.store and self.store.team and run.is_recorded:
            # Whatever stops this has stopped writes too, and those have warned.
            with suppress(CacheappError):
                self.store.team.refuse_if_frozen()
                copy_record(record, self.store.team, requests=run.keep_prompts)
        return record

    @property
    def requests(self) -> "ScannedIndex":
        """The index of the cache's kept requests, as far as it has been read."""
        from cacheapp.runs.scanning import ScannedIndex

        assert self.store is not None
        with self._lock:
            self._requests = self._requests or ScannedIndex(self.store)
            return self._requests

    @property
    def explainer(self) -> "Explainer":
        from cacheapp.runs.explainer import Explainer

        assert self.store is not None
        return Explainer(self.store, self.requests)

    def explain(self, call: "RunCall") -> str:
        """A line on why a call missed. Reading a large cache for it gets a few seconds in all, and no more."""
        run, began = self.run, time.monotonic()
        with suppress(CacheappError):
            if not call.request or self.requests.read_if_due(max(0, _EXPLAINING_SECONDS - self._explaining_seconds)):
                return self.explainer.line(call, run.header if run else None, run.rules if run else None)
        self._explaining_seconds += time.monotonic() - began
        return ""

    def _warn_unrecorded(self, error: CacheappError) -> None:
        self._warn_once("unrecorded", f"The run is not being recorded. {error}")

    def raise_deferred(self) -> None:
        if self._deferred:
            error, self._deferred = self._deferred, None
            raise error

    def _record_or_raise(self, event: CacheEvent) -> None:
        if event.error and is_fatal(event.error):
            raise event.error
        self._record(event)

    def _record(self, event: CacheEvent) -> None:
        if event.outcome is Outcome.NOT_STORED:
            logger.info("Not stored under %s (%s).", event.key, describe(event.reason or ""))
        else:
            self._count(event)
        if event.error:
            self._warn_of(event.error)
        elif event.reason == "damaged":
            advice = "So it is a miss. `cacheapp audit` lists all such entries."
            self._warn_once("damaged", f"The entry under {event.key} is damaged. {advice}")
        elif event.reason == "too-large":
            self._warn_once("too-large", f"A reply was not stored ({describe(event.reason)}).")
        elif event.entry and event.entry.legacy:
            message = (
                f"A reply came from under the legacy key {event.entry.key}. It is used as it is, and never rewritten."
            )
            self._warn_once("legacy", message, LegacyKeyWarning)

    def _warn_of(self, error: CacheappError) -> None:
        if is_fatal(error):
            self._deferred = error
        if error.code == "team":
            self._warn_once("team", str(error))
        elif isinstance(error, Frozen):
            self._warn_once("frozen", "The cache is frozen, so it stores nothing. Pass write=False to say so.")
        elif not isinstance(error, BadInput):
            self._warn_once("unavailable", f"{error} Model calls go on, but their replies may not be cached.")
        elif not isinstance(error, NotStorable):
            self._warn_once("invalid", f"A reply was not stored. {error}")

    def _count(self, event: CacheEvent) -> None:
        with self._lock:
            self._totals.count(event)
            if event.entry and event.entry.counted_by_team:
                self._counted_by_team.count(event)
            if self._unreported or self._report_to is None:
                return
            self._unreported = True
        if self._in_worker:
            self.report()
            return
        timer = threading.Timer(_REPORT_SECONDS, self.report)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # The interpreter is shutting down.
            self.report()

    def reset_counts(self) -> None:
        with self._lock:
            self._at_clear = self._totals.since(Counts())

    def report(self) -> None:
        with self._report_lock:
            with self._lock:
                if not self._unreported or self._report_to is None:
                    return
                self._unreported = False
                totals = self._totals.since(self._counted_by_team)
            # A report is a courtesy. Whatever stops it also stops writes, and those warn.
            with suppress(OSError, CacheappError):
                self._report_to.write(self._report_name, totals)

    def _warn_once(self, topic: str, message: str, category: type[Warning] = CacheWarning) -> None:
        with self._lock:
            first = topic not in self._warned
            self._warned.add(topic)
        if first:
            warn(message, category)


class HasSession(Protocol):
    """A `Cache`, as its transports see it."""

    _session: Session


def _adopt(name: str, store: Store | None, mode: Mode, report_to: UsageReports | None, in_run: bool = False) -> Session:
    session = _sessions.get(name)
    if session is None:
        session = Session(store, mode, report_to, name)
        _adopted.append(session)
    session._left_a_run = in_run and session.run is None
    return session


@atexit.register
def _report_all() -> None:
    for session in list(_sessions.values()):
        session.report()


def _restart_all() -> None:
    """Start afresh in a forked child. It counts from zero and waits for no lock or call of its parent."""
    global _forked
    _forked = True
    for session in list(_sessions.values()):
        session._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
