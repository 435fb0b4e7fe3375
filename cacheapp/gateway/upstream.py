"""A call to an upstream, on a thread or in an event loop, with httpx or httpx2.

The gateway is written once, as coroutines. A blocking call never suspends, so its coroutines
run to their end in one step, with no event loop.
"""

import asyncio
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Headers = list[tuple[str, str]]
Step = Coroutine[Any, Any, None]

# The body is passed on decoded, and over another connection.
_NOT_PASSED_ON = ("content-encoding", "content-length", "transfer-encoding", "connection", "keep-alive")
_ABOUT_THE_BODY = re.compile(
    "(?i)content-.*|transfer-encoding|accept|idempotency-key|cacheapp-(?:draw|scope)|x-goog-upload-.*"
).fullmatch

_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}


@cache
def keep_alive_options() -> list[tuple[int, int, int]]:
    """A NAT forgets a connection that is silent for a few minutes, as one to a model that thinks is.

    Python may name an option that this version of the system lacks, so each is tried first.
    """
    wanted = [
        (socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)
    ]
    taken = []
    with socket.socket() as trial:
        for option in [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *wanted]:
            with suppress(OSError):
                trial.setsockopt(*option)
                taken.append(option)
    return taken


class Outgoing(NamedTuple):
    """A request on its way to the host that the program named. `target` is its path and query."""

    method: str
    target: str
    headers: Headers
    body: bytes = b""
    opening: "Outgoing | None" = None
    """For a resumable upload, the request that must be made first."""

    def header(self, name: str) -> str:
        return next((value for each, value in self.headers if each.lower() == name), "")

    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in self.headers]

    def with_headers(self, changed: Mapping[str, str | None]) -> "Outgoing":
        """The names are in lower case. None takes a header out."""
        headers = [pair for pair in self.headers if pair[0].lower() not in changed]
        return self._replace(headers=headers + [(name, value) for name, value in changed.items() if value is not None])

    def with_body(self, body: bytes) -> "Outgoing":
        framing = {"content-length": str(len(body)), "transfer-encoding": None, "content-encoding": None}
        return self.with_headers(framing)._replace(body=body)

    def beside(self, method: str, target: str, fields: object = None) -> "Outgoing":
        """Another request to the same host, with the same credentials."""
        made = Outgoing(method, target, [pair for pair in self.headers if not _ABOUT_THE_BODY(pair[0])])
        if fields is None:
            return made
        return made.with_body(json.dumps(fields).encode()).with_headers({"content-type": "application/json"})


class UpstreamCall(Protocol):
    """A call as the program's own client would have made it. Nothing is sent before `send`."""

    outgoing: Outgoing

    def beside(self, outgoing: Outgoing) -> "UpstreamCall":
        """Another call to the same host."""

    async def send(self) -> tuple[int, Headers]: ...

    async def read(self) -> bytes | None:
        """The next piece of the body, decoded. None at its end."""

    async def close(self) -> None: ...

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Do what may wait for a disk or a server."""

    async def sleep(self, seconds: float) -> None: ...

    def start(self, step: Step, *, blocking: bool) -> Callable[[], object]:
        """Run a step, for a caller that may or may not block. Returns a function that cancels it if it can."""


async def fetch(call: UpstreamCall, limit: int) -> tuple[int, Headers, bytes | None]:
    """Send a request and read its answer. The body is None if it is past the limit."""
    try:
        status, headers = await call.send()
        return status, headers, await read_to_end(call, limit)
    finally:
        await call.close()


async def read_to_end(call: UpstreamCall, limit: int) -> bytes | None:
    """None if the body is past the limit."""
    body = bytearray()
    while len(body) <= limit and (chunk := await call.read()) is not None:
        body += chunk
    return bytes(body) if len(body) <= limit else None


def run_to_end(step: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that works on a `BlockingUpstream`, and so never suspends."""
    try:
        step.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("A blocking call has suspended.")


class BlockingUpstream:
    def __init__(self, send: Callable[[Outgoing], Any], outgoing: Outgoing) -> None:
        """`send` gives a streamed response. It is called only on a miss."""
        self._send, self.outgoing = send, outgoing
        self._response: Any = None

    def beside(self, outgoing: Outgoing) -> "BlockingUpstream":
        return BlockingUpstream(self._send, outgoing)

    async def send(self) -> tuple[int, Headers]:
        self._response = self._send(self.outgoing)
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
            run_to_end(step)
        else:
            threading.Thread(target=run_to_end, args=(step,), daemon=True).start()
        return lambda: None


class AsyncUpstream:
    def __init__(self, send: Callable[[Outgoing], Coroutine[Any, Any, Any]], outgoing: Outgoing) -> None:
        self._send, self.outgoing, self._loop = send, outgoing, asyncio.get_running_loop()
        self._response: Any = None

    def beside(self, outgoing: Outgoing) -> "AsyncUpstream":
        return AsyncUpstream(self._send, outgoing)

    async def send(self) -> tuple[int, Headers]:
        self._response = await self._send(self.outgoing)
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
