"""One request in the event loop, for the routes that Django does not handle: its headers, its body and its answer."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from cacheapp.core.limits import MAX_BYTES
from cacheapp.server.middleware import PROTECTIVE_HEADERS, body_too_large

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_PROTECTIVE = [(name.lower().encode(), value.encode()) for name, value in PROTECTIVE_HEADERS]


class ClientLeft(ConnectionResetError):
    """The client closed its connection before it had sent all of its request."""


class HttpCall:
    __slots__ = ("_receive", "_send", "has_left", "headers", "method", "path", "query", "scope")

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send, self.has_left = scope, receive, send, False
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers: dict[str, str] = {}
        """By name, in lower case. The values of a repeated header are joined."""
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value

    @property
    def length(self) -> int | None:
        """The body's length, or None if that is not known. The web server has checked the header."""
        if "content-length" in self.headers:
            return int(self.headers["content-length"].partition(",")[0])
        return None if "transfer-encoding" in self.headers or self.scope["http_version"] == "2" else 0

    async def receive(self) -> Message:
        """The next piece of the body. One that breaks off must not pass for a whole one."""
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        return message

    async def body(self) -> bytes:
        """Raises `BadInput` if it is past the limit."""
        pieces, size, has_more = [], 0, True
        while has_more and max(size, self.length or 0) <= MAX_BYTES:
            message = await self.receive()
            pieces.append(piece := message.get("body", b""))
            size, has_more = size + len(piece), message.get("more_body", False)
        if has_more or size > MAX_BYTES:
            raise body_too_large()
        return b"".join(pieces)

    async def wait_until_gone(self) -> None:
        """Call it after the body has been read."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send(self, message: Message) -> None:
        """Send, unless the client has left."""
        try:
            await self._send(message)
        except (OSError, RuntimeError):
            self.has_left = True

    async def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        """`headers` say how the answer may be cached."""
        own = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        await self.send({"type": "http.response.start", "status": status, "headers": own + _PROTECTIVE})

    async def write(self, chunk: bytes, *, is_last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def answer(self, status: int, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        await self.begin(status, headers)
        await self.write(body, is_last=True)
