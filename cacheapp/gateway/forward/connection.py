"""One connection from the program, read and written as HTTP/1.1."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, Self

import h11

RawHeaders = list[tuple[bytes, bytes]]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

CHUNK = 256 * 1024
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def address(self) -> str:
        """The host, with its port unless that is the usual one."""
        return self.url.partition("://")[2].removesuffix(":443" if self.scheme == "https" else ":80")


class Way(NamedTuple):
    """How a program's own client would have reached a host."""

    tls: str = ""
    """As JSON: the roots that it trusts, and the certificate that it shows. Blank for the usual."""
    proxy: str | None = None
    """Blank for none, and None where the user's variables decide."""


USUAL_WAY = Way()


class _Protocol(asyncio.StreamReaderProtocol):
    """Tells of a hang-up at once, also while nobody reads."""

    on_hang_up: Callable[[], object] | None = None
    has_hung_up = False

    def eof_received(self) -> bool | None:
        self._hung_up()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._hung_up()
        super().connection_lost(exc)

    def _hung_up(self) -> None:
        callback, self.on_hang_up, self.has_hung_up = self.on_hang_up, None, True
        if callback:
            callback()


class Connection:
    def __init__(self, streams: Streams, protocol: _Protocol) -> None:
        self.streams, self._protocol = streams, protocol
        self._reader, self._writer = streams
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=CHUNK)

    @classmethod
    async def over(cls, accepted: socket.socket, context: ssl.SSLContext | None = None) -> Self:
        """Take over a socket, and close it in the end. Windows' event loop must be given the same object each time."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK)
        transport, protocol = await loop.connect_accepted_socket(lambda: _Protocol(reader), accepted, ssl=context)
        return cls((reader, asyncio.StreamWriter(transport, protocol, reader, loop)), protocol)

    def on_hang_up(self, callback: Callable[[], object] | None) -> None:
        self._protocol.on_hang_up = callback
        if callback and self._protocol.has_hung_up:
            callback()

    async def next_request(self) -> h11.Request | None:
        """None when the connection can carry no more."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        event = await self._next_event() if self._http.our_state is h11.IDLE else None
        return event if isinstance(event, h11.Request) else None

    async def body(self) -> AsyncIterator[bytes]:
        """What is left of the request's body."""
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[], reason="Continue"))
        while self._http.their_state is h11.SEND_BODY and isinstance(event := await self._next_event(), h11.Data):
            yield bytes(event.data)

    async def answer(self, status: int, headers: RawHeaders, body: bytes) -> None:
        """Send a whole answer, once the program has sent all of its request."""
        async for _ in self.body():
            pass
        head = _response(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._send(head, *([h11.Data(body)] if body else []), h11.EndOfMessage())

    async def begin(self, status: int, headers: RawHeaders) -> None:
        await self._send(_response(status, headers))

    async def write(self, chunk: bytes) -> None:
        if chunk:
            await self._send(h11.Data(chunk))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    def unread(self) -> bytes:
        """What has come after the request, for a connection that leaves HTTP."""
        return self._http.trailing_data[0]

    def close(self) -> None:
        """An answer that has not ended then reaches the program as broken."""
        self._writer.close()

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(CHUNK))
        return event

    async def _send(self, *events: h11.Event) -> None:
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        await self._writer.drain()


async def splice(one: Streams, other: Streams) -> None:
    """Copy bytes both ways, until both sides have finished or one fails."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while chunk := await reader.read(CHUNK):
            writer.write(chunk)
            await writer.drain()
        if not writer.can_write_eof():
            raise ConnectionResetError
        writer.write_eof()

    try:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as both:
                both.create_task(copy(one[0], other[1]))
                both.create_task(copy(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()


def _response(status: int, headers: RawHeaders) -> h11.Response:
    return h11.Response(status_code=status, headers=headers, reason=_PHRASES.get(status, ""))
