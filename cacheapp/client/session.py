"""What the copies of one cache share within a process: its store, counters, warnings and calls in flight."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from cacheapp.client.single_flight import Flights
from cacheapp.client.tally import Tally
from cacheapp.client.warning import WarnOnce
from cacheapp.core.errors import BadInput, CacheappError, is_fatal
from cacheapp.core.lookup import CacheEvent, Outcome, describe
from cacheapp.core.wording import counted
from cacheapp.stores.base import Store
from cacheapp.stores.counted import CountedStore
from cacheapp.stores.layered import LayeredStore
from cacheapp.stores.usage import UsageReports

if TYPE_CHECKING:
    from cacheapp.runs.active import ActiveRun
    from cacheapp.runs.explainer import Explainer
    from cacheapp.runs.explanation import Explanation
    from cacheapp.runs.record import RunCall, RunRecord
    from cacheapp.runs.scanning import ScannedIndex

_EXPLAINING_SECONDS = 10.0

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
        if isinstance(store, LayeredStore):
            store.set_hooks(self._warn_of, lambda: self.keeps_prompts)

    def _start(self) -> None:
        self.flights = Flights()
        self._left_a_run, self.run = self._left_a_run or self.run is not None, None
        self._requests: ScannedIndex | None = None
        self._explaining_seconds = 0.0
        self._lock = threading.Lock()
        self._warnings = WarnOnce()
        self.tally = Tally(self._report_to, is_forked=_forked)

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

    def counted_store(self, *, defer: bool = True) -> CountedStore:
        """The store, with its events counted here.

        A wrong token or an unknown cache, met while storing, is raised at once. With `defer` it waits for the
        next call, so that it cannot keep a reply that is paid for from the caller.
        """
        assert self.store is not None
        if self._left_a_run:
            advice = "Identical requests here are one draw. `cacheapp run` covers every process."
            self._warnings.on("left-run", f"cache.run() does not reach into another process. {advice}")
        record, run = self._record if defer else self._record_or_raise, self.run
        return CountedStore((run and run.replay) or self.store, record, self.keeps_prompts, as_seen=run is not None)

    @property
    def keeps_prompts(self) -> bool:
        run = self.run
        return run.keep_prompts if run else self.mode.keep_prompts

    def begin_run(self, run: "ActiveRun") -> None:
        """Make every call from now on part of a run, and record it if the cache may be written."""
        from cacheapp.runs.log import log_of
        from cacheapp.runs.writer import RecordWriter

        with self._lock:
            if self.run is not None:
                raise BadInput("A run is already under way on this cache. Runs do not nest.")
            self.run = run
        try:
            store = self.store
            if isinstance(store, LayeredStore) and (count := store.drop_retracted()):
                self._warnings.on(
                    run.header.id, f"Moved {counted(count)} to the trash, since the team has removed those replies."
                )
            if store and self.mode.write and (store.medium or store.rest) and not store.frozen:
                run.writer = RecordWriter(log_of(store), run.header, self._warn_unrecorded)
                run.writer.start()
            if store and store.team and run.writer:
                # Whatever stops this stops writes too, and those warn.
                with suppress(CacheappError):
                    run.team_writer = RecordWriter(log_of(store.team), run.header, lambda error: None, may_block=False)
                    run.team_writer.start()
        except CacheappError as error:
            if is_fatal(error):
                self.run = None
                raise
            self._warn_of(error)

    def end_run(
        self,
        run: "ActiveRun",
        exit_status: int,
        explain: "Callable[[RunRecord], Sequence[Explanation]]",
        *,
        was_signalled: bool = False,
    ) -> "tuple[RunRecord, Sequence[Explanation]]":
        """Finish the run's record, save what `explain` tells of its misses, and give the team's cache a copy."""
        from cacheapp.gateway import claims
        from cacheapp.runs import upkeep
        from cacheapp.runs.explanation import with_causes
        from cacheapp.runs.log import log_of

        record, store = run.finish(exit_status, was_signalled=was_signalled), self.store
        self.tally.report()
        claims.wait_for_released()
        explanations = explain(record) if store and record.header.totals.misses else []
        if store and run.is_recorded:
            explained = {call.identity: call for call in with_causes(record, explanations)}
            shared = [run.as_recorded(explained.get(call.identity, call)) for call in record.calls]
            # Whatever stops these has stopped writes too, and those have warned.
            with suppress(CacheappError):
                log_of(store).save_causes(record.header.id, list(explained.values()))
                if run.has_replaced or run.header.flags.refresh:
                    upkeep.drop_unnamed_versions(store)
            with suppress(CacheappError):
                if store.team:
                    upkeep.share_run(replace(record, calls=shared), store, store.team, requests=run.keep_prompts)
        return record, explanations

    def explain_within(self, seconds: float, run: "ActiveRun", record: "RunRecord") -> "list[Explanation]":
        """Explain as many of a run's misses as there is time for, in order."""
        deadline, found = time.monotonic() + seconds, list["Explanation"]()
        for each in self.explainer.explain(record, run.rules) if self.requests.read(seconds) else ():
            found.append(each)
            if time.monotonic() > deadline:
                break
        return found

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
        self._warnings.on("unrecorded", f"The run is not being recorded. {error}")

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
            self.tally.count(event)
        if event.error:
            self._warn_of(event.error)
        else:
            self._warnings.of_event(event)

    def _warn_of(self, error: CacheappError) -> None:
        if is_fatal(error):
            self._deferred = error
        self._warnings.of_error(error)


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
        session.tally.report()


def _restart_all() -> None:
    """Start afresh in a forked child. It counts from zero and waits for no lock or call of its parent."""
    global _forked
    _forked = True
    for session in list(_sessions.values()):
        session._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
