"""A call to an upstream, on a thread or in an event loop, with httpx or httpx2.

The gateway is written once, as coroutines. A blocking call never suspends, so its coroutines
run to their end in one step, with no event loop.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from cacheapp.gateway.messages import Headers

T = TypeVar("T")
Step = Coroutine[Any, Any, None]

# The body is passed on decoded, and over another connection.
_NOT_PASSED_ON = ("content-encoding", "content-length", "transfer-encoding", "connection", "keep-alive")

_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)),
]
"""Socket options. A NAT forgets a connection that is silent for a few minutes, as one to a model that thinks is."""


class UpstreamCall(Protocol):
    async def send(self) -> tuple[int, Headers]: ...

    async def read(self) -> bytes | None:
        """The next piece of the body, decoded. None at its end."""

    async def close(self) -> None: ...

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Do what may wait for a disk or a server."""

    async def sleep(self, seconds: float) -> None: ...

    def start(self, step: Step, *, blocking: bool) -> Callable[[], object]:
        """Run a step, for a caller that may or may not block. Returns a function that cancels it if it can."""


class BlockingUpstream:
    def __init__(self, send: Callable[[], Any]) -> None:
        """`send` gives a streamed response. It is called only on a miss."""
        self._send = send
        self._response: Any = None

    async def send(self) -> tuple[int, Headers]:
        self._response = self._send()
        self._chunks = self._response.iter_bytes()
        return _head(self._response)

    async def read(self) -> bytes | None:
        chunk: bytes | None = next(self._chunks, None)
        return chunk

    async def close(self) -> None:
        if self._response is not None:
            self._response.close()

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, step: Step, *, blocking: bool) -> Callable[[], object]:
        if blocking:
            _run(step)
        else:
            threading.Thread(target=_run, args=(step,), daemon=True).start()
        return lambda: None


class AsyncUpstream:
    def __init__(self, send: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        self._response: Any = None

    async def send(self) -> tuple[int, Headers]:
        self._response = await self._send()
        self._chunks = self._response.aiter_bytes()
        return _head(self._response)

    async def read(self) -> bytes | None:
        chunk: bytes | None = await anext(self._chunks, None)
        return chunk

    async def close(self) -> None:
        if self._response is not None:
            await self._response.aclose()

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def start(self, step: Step, *, blocking: bool) -> Callable[[], object]:
        """Run a step as a task, which goes on for the others if the caller that began it is cancelled."""
        if self._loop.is_closed():
            step.close()
            raise ConnectionAbortedError("The event loop that made the shared call has closed.")
        return asyncio.run_coroutine_threadsafe(step, self._loop).cancel


def _head(response: Any) -> tuple[int, Headers]:
    pairs = ((name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in response.headers.raw)
    return response.status_code, [(name, value) for name, value in pairs if name not in _NOT_PASSED_ON]


def _run(step: Step) -> None:
    with suppress(StopIteration):
        step.send(None)
