"""Runs a WSGI application on a thread, for a request that came through RSGI."""

import asyncio
import io
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from wsgiref.types import WSGIApplication

import psutil

from cacheapp.server.middleware import body_too_large

_PREFETCHED, _CHUNK = 64 * 1024, 64 * 1024
# A download holds its thread for as long as its reader likes.
_threads = ThreadPoolExecutor(256, "request")
_FIXED = {
    "SCRIPT_NAME": "",
    "SERVER_NAME": "localhost",
    "SERVER_PORT": "0",
    "SERVER_PROTOCOL": "HTTP/1.1",
    "wsgi.url_scheme": "http",
    "wsgi.input_terminated": True,
    "wsgi.errors": sys.stderr,
}


def environ_of(scope: Any) -> dict[str, Any]:
    """The request as WSGI describes one, without its body."""
    path = scope.path if scope.path.isascii() else scope.path.encode().decode("latin-1")
    environ = {"REQUEST_METHOD": scope.method, "PATH_INFO": path, "QUERY_STRING": scope.query_string}
    for name, value in _headers(scope):
        name = _variable(name)
        environ[name] = f"{environ[name]}{'; ' if name == 'HTTP_COOKIE' else ', '}{value}" if name in environ else value
    environ["cacheapp.scope"] = scope
    if "HTTP_HOST" not in environ and scope.authority:
        environ["HTTP_HOST"] = scope.authority
    return environ


async def read_body(environ: dict[str, Any], protocol: Any, most: int) -> bytes:
    declared = _length(environ)
    if declared is not None and declared <= most:
        return bytes(await protocol())
    body = bytearray()
    if declared is None:
        async for chunk in protocol:
            body += chunk
            if len(body) > most:
                break
        else:
            return bytes(body)
    raise body_too_large()


async def serve(application: WSGIApplication, environ: dict[str, Any], protocol: Any) -> None:
    """A large body is read only as the application asks for it, and so only after the token is checked."""
    loop, length = asyncio.get_running_loop(), _length(environ)

    def in_loop(start: Callable[[], Awaitable[Any]]) -> Any:
        async def run() -> Any:
            return await start()

        return asyncio.run_coroutine_threadsafe(run(), loop).result()

    if length is not None and length <= _PREFETCHED:
        environ["wsgi.input"] = io.BytesIO(await protocol() if length else b"")
    else:
        chunks = aiter(protocol)
        environ["wsgi.input"] = io.BufferedReader(_Body(partial(in_loop, partial(_next_chunk, chunks))), _CHUNK)
    if whole := await loop.run_in_executor(_threads, _respond, application, environ | _FIXED, protocol, in_loop):
        protocol.response_bytes(*whole)


async def all_ended() -> None:
    """Wait for the threads of requests whose clients have left. They need the event loop to hear of that."""
    await asyncio.to_thread(_threads.shutdown)


def break_connection(environ: dict[str, Any]) -> None:
    """Tell the client that a body is not whole. RSGI can only end a stream properly, so this goes to the socket.

    Windows does not say which socket that is. There the body just ends.
    """
    host, _, port = environ["cacheapp.scope"].client.rpartition(":")
    time.sleep(0.05)  # For what has been sent to leave.
    for each in psutil.Process().net_connections("tcp"):
        if each.fd >= 0 and each.raddr and each.raddr.port == int(port) and each.raddr.ip in host:
            with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def _respond(application: WSGIApplication, environ: dict[str, Any], protocol: Any, in_loop: Any) -> Any:
    """Returns the status, headers and body of an answer that is in memory. Any other is sent from here."""
    head: list[Any] = []

    def start_response(status: str, headers: list[tuple[str, str]], error: object = None) -> Any:
        head[:] = int(status[:3]), headers

    body = application(environ, start_response)
    try:
        if not getattr(body, "streaming", False):
            return *head, b"".join(body)
        stream, waiting = protocol.response_stream(*head), bytearray()
        try:
            for chunk in body:
                waiting += chunk
                if len(waiting) >= _CHUNK:
                    in_loop(partial(stream.send_bytes, bytes(waiting)))
                    waiting.clear()
            in_loop(partial(stream.send_bytes, bytes(waiting)))
        except Exception:
            break_connection(environ)
            raise
        return None
    finally:
        if close := getattr(body, "close", None):
            close()


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes | None:
    # With a default, `anext` crashes Python 3.11 if the iterator ends without being awaited, as this one does.
    try:
        return await anext(chunks)
    except StopAsyncIteration:
        return None


def _headers(scope: Any) -> list[tuple[str, str]]:
    """RSGI gives a value that is not ASCII as no text at all, so such a header is blank."""
    try:
        return list(scope.headers.items())
    except Exception:
        return [(name, scope.headers.get(name) or "") for name in scope.headers.keys()]  # noqa: SIM118


@lru_cache(maxsize=256)
def _variable(header: str) -> str:
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def _length(environ: dict[str, Any]) -> int | None:
    """The body's length, or None if that is not known. The web server has checked the header."""
    if "CONTENT_LENGTH" in environ:
        return int(environ["CONTENT_LENGTH"].partition(",")[0])
    is_empty = "HTTP_TRANSFER_ENCODING" not in environ and environ["cacheapp.scope"].http_version != "2"
    return 0 if is_empty else None


class _Body(io.RawIOBase):
    def __init__(self, next_chunk: Callable[[], bytes | None]) -> None:
        self._next_chunk, self._rest, self._has_ended = next_chunk, memoryview(b""), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (self._rest or self._has_ended):
            chunk = self._next_chunk()
            self._rest, self._has_ended = memoryview(chunk or b""), chunk is None
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
