"""Lets the threads and tasks that ask for one key at once share one call."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextvars import ContextVar
from types import TracebackType
from typing import NamedTuple

from cacheapp.core.reply import Reply

_leading: ContextVar[tuple[object, ...]] = ContextVar("cacheapp_flights", default=())


class SharedReply(NamedTuple):
    """A call's reply. `held` says that the cache now has it, so that another look-up would be a hit."""

    reply: Reply
    held: bool
    reason: str | None = None
    """Why it was not stored."""


class Flight:
    """One call. The leader makes it inside `with flight:` and sets `result`; followers wait on `landing`."""

    __slots__ = ("_flights", "_key", "_token", "landing", "result", "thread")

    def __init__(self, flights: "Flights", key: Hashable) -> None:
        self._flights, self._key = flights, key
        self.thread = threading.get_ident()
        self.result: SharedReply | None = None
        self.landing: Future[SharedReply | None] | None = None

    def __enter__(self) -> None:
        self._token = _leading.set((*_leading.get(), self))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._flights.land(self._key, self)
        if self.landing is not None:
            # A failed call fails for all. A cancelled or interrupted leader gives None: try again.
            if isinstance(error, Exception):
                self.landing.set_exception(error)
            else:
                self.landing.set_result(self.result)
        _leading.reset(self._token)


class Flights:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: dict[Hashable, Flight] = {}

    def join(self, key: Hashable, *, blocking: bool) -> Flight | Future[SharedReply | None]:
        """A flight to lead, or the landing of another caller's flight to wait for."""
        with self._lock:
            flight = self._flights.get(key)
            if flight is None:
                flight = self._flights[key] = Flight(self, key)
                return flight
            # Waiting would never end inside the leader's own call, or on the thread of its event loop.
            if flight in _leading.get() or (blocking and flight.thread == threading.get_ident()):
                return Flight(self, key)
            if flight.landing is None:
                flight.landing = Future()
                # A running future cannot be cancelled, so one follower giving up leaves the others waiting.
                flight.landing.set_running_or_notify_cancel()
            return flight.landing

    def land(self, key: Hashable, flight: Flight) -> None:
        with self._lock:
            if self._flights.get(key) is flight:
                del self._flights[key]
