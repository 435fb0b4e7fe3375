"""What the copies of one cache share within a process: its store, counters, warnings and calls in flight."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

from cacheapp.client import cautions
from cacheapp.client.flights import Flights
from cacheapp.core.counts import Counts
from cacheapp.core.errors import CacheappError
from cacheapp.core.reply import Entry
from cacheapp.stores import usage
from cacheapp.stores.base import Store

_REPORT_SECONDS = 1.0

_sessions: "WeakValueDictionary[str, Session]" = WeakValueDictionary()
# A worker unpickles the cache anew for each task. Holding it here gives all those tasks one session.
_adopted: "list[Session]" = []
_forked = False
_draws: ContextVar[Mapping[str, int]] = ContextVar("cacheapp_draws", default=MappingProxyType({}))


class Session:
    def __init__(self, store: Store | None, report_to: str | None, name: str | None = None) -> None:
        """`report_to` is the directory that gets this process's usage report, if any does."""
        self.store = store
        self.refusal: CacheappError | None = None
        self._report_to = report_to
        self._name = name or os.urandom(16).hex()
        self._start()
        _sessions[self._name] = self

    def _start(self) -> None:
        self.flights = Flights()
        self._lock = threading.Lock()
        self._report_lock = threading.Lock()
        self._warned: set[str] = set()
        self._run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}-{os.urandom(4).hex()}"
        # The report's totals only ever grow. A clear moves the mark that `counts` starts from.
        self._totals = Counts()
        self._at_clear = Counts()
        self._unreported = False
        # A pool ends its workers with no chance to report, so a worker reports as it goes.
        multiprocessing = sys.modules.get("multiprocessing")
        self._in_worker = _forked or bool(multiprocessing and multiprocessing.current_process().name != "MainProcess")

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self._name, self.store, self._report_to)

    def __deepcopy__(self, memo: object) -> "Session":
        return self

    @property
    def draw(self) -> int:
        return _draws.get().get(self._name, 0)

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

    def count(self, *, found: Entry | None = None, write: bool = False) -> None:
        """Count one write, or else one look-up."""
        with self._lock:
            if write:
                self._totals.writes += 1
            else:
                self._totals.count_lookup(found)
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
                totals = self._totals.since(Counts())
            # A report is a courtesy. Whatever stops it also stops writes, and those warn.
            with suppress(OSError, CacheappError):
                usage.write_report(self._report_to, self._run, totals)

    def warn_once(self, topic: str, message: str, category: type[Warning] = cautions.CacheWarning) -> None:
        with self._lock:
            first = topic not in self._warned
            self._warned.add(topic)
        if first:
            cautions.warn(message, category)


def _adopt(name: str, store: Store | None, report_to: str | None) -> Session:
    session = _sessions.get(name)
    if session is None:
        session = Session(store, report_to, name)
        _adopted.append(session)
    return session


@atexit.register
def _report_all() -> None:
    for session in list(_sessions.values()):
        session.report()


def _restart_all() -> None:
    """A child counts from zero in a report of its own, and waits for no lock or call of its parent."""
    global _forked
    _forked = True
    for session in list(_sessions.values()):
        session._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
