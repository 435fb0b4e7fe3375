"""Accepts the program's connections, checks the password, and opens or tunnels each one."""

import asyncio
import base64
import hmac
import json
import logging
import secrets
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from cacheapp.gateway.forward import hooked, placeholders
from cacheapp.gateway.forward.connection import CHUNK, Connection, Origin, splice
from cacheapp.gateway.forward.environment import Authority
from cacheapp.gateway.forward.handler import Handler
from cacheapp.gateway.forward.hooked import Handover

_CHALLENGE = [(b"proxy-authenticate", b'Basic realm="cacheapp run"')]
_REFUSED_TUNNEL = (
    b'HTTP/1.1 407 Proxy Authentication Required\r\nProxy-Authenticate: Basic realm="cacheapp run"\r\n'
    b"Content-Length: 0\r\n\r\n"
)
_METHODS = (b"GET ", b"POST", b"PUT ", b"HEAD", b"PATC", b"DELE", b"OPTI")
_TLS_HANDSHAKE = b"\x16"
# How a handshake offers HTTP/2 alone, as gRPC does.
_ONLY_HTTP2 = (b"\x00\x10\x00\x05\x00\x03\x02h2", b"\x08grpc-exp")
_FIRST_WORD_SECONDS, _HANDSHAKE_SECONDS = 1.0, 60.0
_STORE_THREADS = 64

logger = logging.getLogger(__name__)


class ForwardProxy:
    """Listens on loopback from the moment that it is made, and serves on a thread of its own once started."""

    def __init__(self, handler: Handler, authority: Authority) -> None:
        self._handler, self._authority = handler, authority
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._listener.setblocking(False)
        self.port, self.password = self._listener.getsockname()[1], secrets.token_hex(16)
        login = f"cacheapp:{self.password}"
        self.url = f"http://{login}@127.0.0.1:{self.port}"
        self.direct_url = f"http://127.0.0.1:{self.port}/{self.password}"
        """For a client that cannot be made to trust the run. `DIRECT_URL/HOST/PATH` stands for `https://HOST/PATH`."""
        self._login = base64.b64encode(login.encode())
        self.tunnelled: set[str] = set()
        """The hosts whose connections it did not look into."""
        self.distrusted: Counter[str] = Counter()
        """The hosts for which the program refused this run's certificate."""
        self._has_asked: dict[str, bool] = {}
        """For each host that it stood in for, whether a request followed. curl checks a certificate that late."""
        self._bare: set[socket.socket] = set()
        """The sockets that no `Connection` has taken over."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._threads = ThreadPoolExecutor(_STORE_THREADS)
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=lambda: self._loop.run_until_complete(self._serve()), daemon=True)

    def start(self) -> None:
        self._loop.set_default_executor(self._threads)
        self._thread.start()

    def stop(self) -> None:
        """Drop the calls in flight, and wait for the replies that are being stored."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._threads.shutdown()
        self.distrusted.update(address for address, has_asked in self._has_asked.items() if not has_asked)
        if self._handler.offline:
            self._handler.hosts.refused.update(+self.distrusted)

    async def _serve(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await self._stopping.wait()
        for task in (tasks := [accepting, *self._tasks]):
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(self._listener)
            except OSError:
                # Out of descriptors. The connection waits in the backlog.
                await asyncio.sleep(0.1)
                continue
            self._tasks.add(task := asyncio.create_task(self._take(accepted)))
            task.add_done_callback(self._tasks.discard)

    async def _take(self, accepted: socket.socket) -> None:
        connection = None
        self._bare.add(accepted)
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            origin = None
            # A program may connect long before it asks for anything.
            while origin is None and (await _peek(accepted, None)).startswith(b"CONN"):
                origin = await self._read_connect(accepted)
            if origin is None:
                await self._serve_requests(connection := await self._connection_over(accepted), None)
            elif opened := await self._open_or_tunnel(accepted, origin):
                await self._serve_requests(connection := opened[0], opened[1])
        except (OSError, h11.ProtocolError, ValueError):
            logger.debug("A connection failed", exc_info=True)
        except Exception:
            logger.exception("The run's proxy failed on a request")
        finally:
            if connection:
                connection.close()
            if accepted in self._bare:
                self._bare.remove(accepted)
                accepted.close()

    async def _connection_over(self, accepted: socket.socket, context: ssl.SSLContext | None = None) -> Connection:
        self._bare.remove(accepted)
        return await Connection.over(accepted, context)

    async def _read_connect(self, accepted: socket.socket) -> Origin | None:
        """Read a CONNECT. With a wrong password it is challenged, as curl expects before it sends the right one."""
        parser = h11.Connection(h11.SERVER)
        while (request := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await self._loop.sock_recv(accepted, CHUNK))
        if not isinstance(request, h11.Request):
            raise ConnectionResetError
        if not self._has_password(request):
            await self._loop.sock_sendall(accepted, _REFUSED_TUNNEL)
            return None
        parts = urlsplit(f"//{request.target.decode()}")
        return Origin("https", parts.hostname or "", parts.port or 443)

    async def _open_or_tunnel(self, accepted: socket.socket, origin: Origin) -> tuple[Connection, Origin] | None:
        """Open what is plain HTTP, or TLS to a model host, or offline to any. Tunnel all else, and return None."""
        hosts, is_offline = self._handler.hosts, self._handler.offline
        is_passed = hosts.is_passed(origin.host, origin.port)
        is_model_host = not is_passed and hosts.serves_models(origin.host, origin.port)
        looks_into = is_model_host or (is_offline and not is_passed)
        # Node tunnels plain HTTP too, to any port. Otherwise a host that is down is reported as such.
        is_tunnel = is_passed or (origin.port == 443 and not looks_into)
        upstream = await self._handler.outbound.connect(origin) if is_tunnel else None
        await self._loop.sock_sendall(accepted, b"HTTP/1.1 200 Connection established\r\n\r\n")
        if upstream is None:
            first = await _peek(accepted, _HANDSHAKE_SECONDS if looks_into else _FIRST_WORD_SECONDS)
            if first.startswith(_METHODS):
                return await self._connection_over(accepted), origin._replace(scheme="http")
            if looks_into and first.startswith(_TLS_HANDSHAKE) and not any(each in first for each in _ONLY_HTTP2):
                # Counted first, since a program that refuses the certificate may end before we hear of it.
                self.distrusted[origin.address] += 1
                connection = await self._connection_over(accepted, self._authority.context_for(origin.host))
                self.distrusted[origin.address] -= 1
                self._has_asked.setdefault(origin.address, False)
                return connection, origin
            if is_offline:
                hosts.refused[origin.address] += 1
                raise ConnectionRefusedError
            upstream = await self._handler.outbound.connect(origin)
        hosts.note_reached(origin.address, may_cost=is_model_host)
        if not (is_passed or is_model_host):
            self.tunnelled.add(origin.address)
        await splice((await self._connection_over(accepted)).streams, upstream)
        return None

    async def _serve_requests(self, connection: Connection, tunnel: Origin | None) -> None:
        while request := await connection.next_request():
            header = next((value for name, value in request.headers if name == hooked.HEADER), None)
            if header and not tunnel and (told := hooked.read_handover(header, self.password)):
                await self._handler.handle(connection, request, told, request.target)
            elif tunnel:
                self._has_asked[tunnel.address] = True
                await self._handler.handle(connection, request, Handover(tunnel), request.target)
            elif direct := self._sent_directly(request):
                await self._handler.handle(connection, *direct)
            elif self._handler.offline and placeholders.TOKEN_PATH.encode() in request.target:
                await connection.answer(
                    200, [(b"content-type", b"application/json")], json.dumps(placeholders.token()).encode()
                )
            elif not self._has_password(request):
                await connection.answer(407, _CHALLENGE, b"")
            elif (parts := urlsplit(request.target)).scheme in (b"http", b"https") and parts.hostname:
                scheme = parts.scheme.decode()
                origin = Origin(scheme, parts.hostname.decode(), parts.port or (443 if scheme == "https" else 80))
                target = request.target[len(parts.scheme) + len(b"://") + len(parts.netloc) :]
                await self._handler.handle(connection, request, Handover(origin), b"/" + target.removeprefix(b"/"))
            else:
                await connection.answer(400, [], b"This is the proxy of a cacheapp run, and no server.\n")

    def _sent_directly(self, request: h11.Request) -> tuple[h11.Request, Handover, bytes] | None:
        """A request to `direct_url`, as its host would get it. A client may send it by way of the proxy too."""
        _, password, address, rest = (
            *request.target.removeprefix(b"http://127.0.0.1:%d" % self.port).split(b"/", 3),
            b"",
            b"",
            b"",
        )[:4]
        if not (
            hmac.compare_digest(password, self.password.encode()) and (parts := urlsplit(b"//" + address)).hostname
        ):
            return None
        headers = [(b"Host", address), *(pair for pair in request.headers.raw_items() if pair[0].lower() != b"host")]
        origin = Origin("https", parts.hostname.decode(), parts.port or 443)
        return h11.Request(method=request.method, target=b"/" + rest, headers=headers), Handover(origin), b"/" + rest

    def _has_password(self, request: h11.Request) -> bool:
        sent = next((value for name, value in request.headers if name == b"proxy-authorization"), b"")
        return hmac.compare_digest(sent.rpartition(b" ")[2], self._login)


async def _peek(accepted: socket.socket, seconds: float | None) -> bytes:
    """What has come, without taking it from the socket. Blank if nothing comes in time.

    asyncio cannot hand bytes back to TLS, and has no wait for a peek that also works on Windows.
    """
    pause, waited = 0.0005, 0.0
    while seconds is None or waited < seconds:
        with suppress(BlockingIOError):
            return accepted.recv(16 * 1024, socket.MSG_PEEK)
        await asyncio.sleep(pause)
        waited, pause = waited + pause, min(2 * pause, 0.02)
    return b""
