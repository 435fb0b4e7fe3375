"""Lets identical requests in flight share one exchange. Each caller reads it from its start, at its own pace.

Whichever caller needs the next piece fetches it, so none waits for another to get round to reading.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from weakref import WeakValueDictionary

from cacheapp.core.errors import CacheappError
from cacheapp.gateway.claims import NO_CLAIM, Claim
from cacheapp.gateway.exchange import ExchangeState, Piece, UpstreamExchange
from cacheapp.gateway.lookup import CacheLookup
from cacheapp.gateway.messages import Head
from cacheapp.gateway.run_exchange import RunExchange
from cacheapp.gateway.upstream import AsyncUpstream, UpstreamCall
from cacheapp.providers import reply_headers

# Callers with other credentials must not see this one's account in the headers.
_SHARED_HEADERS = {"content-type", "location", "retry-after", "retry-after-ms", "x-should-retry", *reply_headers.KEPT}


class _Link:
    """A piece is kept only while some caller has yet to read it, or could still join."""

    __slots__ = ("next", "piece")

    def __init__(self, piece: Piece | Exception) -> None:
        self.piece = piece
        self.next: _Link | None = None


class SharedCallState(Enum):
    OPEN = auto()
    """Every piece is kept, so that another caller can join and read from the start."""
    CLOSED = auto()
    """The reply's fate is decided, or the call may have hung. Those who joined read on; a new caller looks it up."""
    ENDED = auto()
    """The last piece has come, or the last caller has left."""


class SharedCall:
    """One exchange, and the pieces that it has produced so far."""

    def __init__(self, exchange: UpstreamExchange) -> None:
        self.exchange = exchange
        self._lock = threading.Lock()
        self._last = _Link(None)
        self._first: _Link | None = self._last
        self._state, self.readers = SharedCallState.OPEN, 0
        self.has_followers = False
        self._step: Future[None] | None = None
        self._cancel: Callable[[], object] = lambda: None
        self._loop_thread = threading.get_ident() if isinstance(exchange.upstream, AsyncUpstream) else None

    def join(self, *, blocking: bool) -> _Link | None:
        """Add a reader. None if it is too late, or if its waiting would stop the event loop that the call runs on."""
        with self._lock:
            if self._state is not SharedCallState.OPEN or (blocking and self._loop_thread == threading.get_ident()):
                return None
            self.has_followers |= self.readers > 0
            self.readers += 1
            return self._first

    def fetch_after(self, link: _Link, *, blocking: bool) -> Future[None] | None:
        """Start to fetch the piece after `link`. Returns what to wait for, or None if it is there."""
        with self._lock:
            if link.next or self._step:
                return None if link.next else self._step
            self._step = step = _running()
        try:
            cancel = self.exchange.upstream.start(self._advance(step), blocking=blocking)
        except ConnectionError as error:
            self._publish([error], step)
        else:
            self._cancel = cancel
        return step

    def leave(self, *, blocking: bool) -> Future[None] | None:
        """Drop a reader. The last to leave frees the upstream call. Returns what to wait for."""
        with self._lock:
            self.readers -= 1
            if self.readers and self._state is SharedCallState.OPEN and (self._step or self._last.piece is None):
                self._give_up_on()
            if self.readers or self._state is SharedCallState.ENDED:
                return None
            self._enter(SharedCallState.ENDED)
        done = _running()
        with suppress(ConnectionError, RuntimeError):
            self._cancel()
            self.exchange.upstream.start(self._abandon(done), blocking=blocking)
            return done
        return None

    async def _advance(self, step: Future[None]) -> None:
        pieces: list[Piece | Exception] = [ConnectionAbortedError("The shared call was interrupted.")]
        try:
            pieces = [*await self.exchange.advance()]
        except Exception as error:
            pieces = [error]
            await self.exchange.abandon(error)
        except BaseException:
            await self.exchange.abandon()
            raise
        finally:
            self._publish(pieces, step)

    async def _abandon(self, done: Future[None]) -> None:
        try:
            await self.exchange.abandon()
        finally:
            done.set_result(None)

    def _publish(self, pieces: list[Piece | Exception], step: Future[None]) -> None:
        with self._lock:
            for piece in pieces:
                self._last.next = link = _Link(piece)
                self._last = link
            if pieces and not isinstance(pieces[-1], Head | bytes):
                self._enter(SharedCallState.ENDED)
            elif self._state is SharedCallState.OPEN and self.exchange.state is not ExchangeState.RECORDING:
                self._enter(SharedCallState.CLOSED)
            self._step = None
        step.set_result(None)

    def _give_up_on(self) -> None:
        """A caller has left while the upstream was silent. It may have hung, so a retry gets a call of its own."""
        self._enter(SharedCallState.CLOSED)
        self.exchange.claim.release()

    def _enter(self, state: SharedCallState) -> None:
        self._state, self._first = state, None


class Subscriber:
    """One request's view of a shared call. `next` and `leave` block; `anext` and `aleave` do not."""

    def __init__(
        self,
        scope: Hashable,
        lookup: CacheLookup,
        upstream: UpstreamCall,
        *,
        patience: float | None = None,
        claim: Claim = NO_CLAIM,
    ) -> None:
        """Only callers in one `scope`, which stands for the cache, share a call.

        One that waits on another's for `patience` seconds of silence gets `TimeoutError`.
        """
        request = lookup.request
        is_in_run = request.call and request.run and request.run.header.source != "proxy"
        self._own = (RunExchange if is_in_run else UpstreamExchange)(lookup, upstream, claim)
        self._blocking, self._patience = not isinstance(upstream, AsyncUpstream), patience
        shares = not (request.bypass or request.offline) and (request.read or request.write)
        self._identity = (scope, request.key, request.read, request.write, bool(request.run)) if shares else None
        self._left: bool = False
        self._has_begun = False
        self._join()

    @property
    def has_all(self) -> bool:
        """Whether the rest of the body is here already."""
        following = self._link.next
        return bool(following and following.next and following.next.piece is None)

    @property
    def own_call(self) -> SharedCall | None:
        """The call that goes over this caller's connection, unless it follows another's."""
        return None if self._follows else self._shared

    def next(self) -> Piece:
        while True:
            while waiting := self._shared.fetch_after(self._link, blocking=not self._follows):
                waiting.result(self._patience if self._follows else None)
            if not self._rejoins():
                return self._take()

    async def anext(self) -> Piece:
        while True:
            while waiting := self._shared.fetch_after(self._link, blocking=False):
                async with asyncio.timeout(self._patience if self._follows else None):
                    await asyncio.wrap_future(waiting)
            if not self._rejoins():
                return self._take()

    def leave(self) -> None:
        if not self._left:
            self._left = True
            self.settle(delivered=False)
            self._shared.leave(blocking=True)
            self._count()

    def settle(self, *, delivered: bool) -> None:
        """Tell the run how the call ended. This frees a draw, so it comes before the program can retry."""
        self._own.lookup.end(delivered=delivered, leader=self._shared.exchange.lookup if self._follows else None)

    async def aleave(self) -> None:
        if not self._left:
            self._left = True
            self.settle(delivered=False)
            if waiting := self._shared.leave(blocking=False):
                await asyncio.wrap_future(waiting)
            if self._follows:
                await asyncio.to_thread(self._count)

    @property
    def _follows(self) -> bool:
        return self._shared.exchange is not self._own

    def _join(self) -> None:
        with _in_flight.lock:
            shared = _in_flight.calls.get(self._identity) if self._identity else None
            link = shared and shared.join(blocking=self._blocking)
            if not (shared and link):
                shared = SharedCall(self._own)
                link = shared.join(blocking=False)
                if self._identity:
                    _in_flight.calls[self._identity] = shared
        assert link is not None
        self._shared, self._link, self._left = shared, link, False

    def _rejoins(self) -> bool:
        """Try again after an error that may be about another caller's key, budget or timeout. Says if it did."""
        piece, theirs = self._link.next and self._link.next.piece, self._shared.exchange.request
        ours = self._own.request
        is_alike = (theirs.credentials, theirs.budget) == (ours.credentials, ours.budget)
        refused = isinstance(piece, Head) and piece.status >= 400 and not is_alike
        timed_out = type(piece).__name__ == "ReadTimeout" and not self._has_begun
        if not (refused or (timed_out and self._follows)):
            return False
        self._shared.leave(blocking=self._blocking)
        self._join()
        return True

    def _take(self) -> Piece:
        assert self._link.next is not None
        self._link = self._link.next
        piece, self._has_begun = self._link.piece, True
        if self._shared.exchange.state not in (ExchangeState.NEW, ExchangeState.RECORDING):
            self.settle(delivered=not isinstance(piece, Exception))
        if isinstance(piece, Exception):
            raise piece
        if isinstance(piece, Head) and self._follows:
            headers = [(name, value) for name, value in piece.headers if name in _SHARED_HEADERS]
            return Head(piece.status, headers, piece.cache_status + "; collapsed" * ("fwd=" in piece.cache_status))
        return piece

    def _count(self) -> None:
        """Record the look-up of a caller that another's call answered."""
        if self._follows and self._own.request.read:
            store, held = self._own.lookup.store, self._shared.exchange.lookup.held
            with suppress(CacheappError):
                store.look_up(held.key) if held else store.miss(self._own.request.key)


def _running() -> Future[None]:
    """A future that cannot be cancelled, so that one caller giving up leaves the others waiting."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def waiting_callers() -> int:
    """How many requests in this process are waiting on a call that can be shared."""
    with _in_flight.lock:
        return sum(shared.readers for shared in _in_flight.calls.values())


class _InFlight:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.calls: WeakValueDictionary[Hashable, SharedCall] = WeakValueDictionary()


_in_flight = _InFlight()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_flight.reset)
