"""A proxy's way out: to a host, or through the user's own proxy where the program would have used that."""

import asyncio
import json
import ssl
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from socksio import SOCKSError

from cacheapp.core.jsontext import Node
from cacheapp.gateway.forward.connection import CHUNK, USUAL_WAY, Origin, Streams, Way
from cacheapp.gateway.upstream import Outgoing, keep_alive_options
from cacheapp.hook.handover import is_in_range
from cacheapp.system import network

_MOST_IDLE = 256


class Outbound:
    """It belongs to one event loop. With no `timeout`, the caller's own applies, and ends a call by hanging up."""

    def __init__(
        self, more_roots: Iterable[str] = (), timeout: httpx.Timeout | None = None, *, direct_loopback: bool = False
    ) -> None:
        self._direct_loopback = direct_loopback
        self._more_roots, self._extensions = more_roots, {"timeout": timeout.as_dict()} if timeout else {}
        # One connection each, since a pool of a thousand takes httpx time that grows with its square.
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._idle: dict[tuple[Origin, Way], list[httpx.AsyncHTTPTransport]] = defaultdict(list)

    @cached_property
    def context(self) -> ssl.SSLContext:
        return network.client_context(self._more_roots)

    async def send(
        self, origin: Origin, outgoing: Outgoing, way: Way = USUAL_WAY, rest: AsyncIterable[bytes] | None = None
    ) -> httpx.Response:
        """Send a request with its target and headers exactly as given, so that a signature stays valid.

        `rest` is what is still to come of its body.
        """

        async def body() -> AsyncIterator[bytes]:
            for start in range(0, len(outgoing.body), CHUNK):
                yield outgoing.body[start : start + CHUNK]
            if rest:
                async for chunk in rest:
                    yield chunk

        idle = self._idle[origin, way]
        transport = idle.pop() if idle else self._transport(origin, way)
        # httpx would use this target for its request to an HTTP proxy too.
        is_proxied = (self._proxy_for(origin, way) or "").startswith("http")
        extensions: dict[str, Any] = {} if is_proxied else {"target": outgoing.target.encode("latin-1")}
        request = httpx.Request(
            outgoing.method,
            origin.url + outgoing.target,
            headers=outgoing.raw_headers(),
            stream=_Stream(body()),
            extensions=extensions | self._extensions,
        )
        try:
            response = await transport.handle_async_request(request)
        except SOCKSError as error:
            raise httpx.ProxyError(f"Your SOCKS proxy failed: {error}") from None
        assert isinstance(response.stream, httpx.AsyncByteStream)
        inner = response.stream

        async def release() -> None:
            await inner.aclose()
            if len(idle) < _MOST_IDLE:
                idle.append(transport)
            else:
                await transport.aclose()

        response.stream, response.request = _Stream(inner, release), request
        return response

    async def connect(self, origin: Origin, way: Way = USUAL_WAY, *, secure: bool = False) -> Streams:
        """Open a bare connection. Raises `OSError`."""
        options: dict[str, Any] = {"ssl": self._context_for(way), "server_hostname": origin.host} if secure else {}
        if not (via := self._proxy_for(origin, way)):
            return await asyncio.open_connection(origin.host, origin.port, happy_eyeballs_delay=0.25, **options)
        from python_socks import ProxyError
        from python_socks.async_.asyncio.v2 import Proxy

        scheme, _, rest = via.partition("://")
        known = {"https": "http", "socks5h": "socks5", "socks4a": "socks4"}.get(scheme, scheme)
        port = "" if urlsplit(via).port else {"http": ":80", "https": ":443"}.get(scheme, ":1080")
        try:
            proxy = Proxy.from_url(
                f"{known}://{rest.rstrip('/')}{port}", rdns=True, proxy_ssl=self.context if scheme == "https" else None
            )
            stream = await proxy.connect(origin.host, origin.port, dest_ssl=options.get("ssl"))
        except (ProxyError, ValueError) as error:
            raise ConnectionError(f"Your proxy failed: {error}") from None
        return stream.reader, stream.writer

    async def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                await idle.pop().aclose()

    def _context_for(self, way: Way) -> ssl.SSLContext:
        if way.tls and way.tls not in self._contexts:
            self._contexts[way.tls] = network.context_like(Node(json.loads(way.tls)), self._more_roots)
        return self._contexts[way.tls] if way.tls else self.context

    def _proxy_for(self, origin: Origin, way: Way) -> str | None:
        if way.proxy is not None:
            return way.proxy
        return None if self._direct_loopback and network.is_loopback(origin.host) else _users_proxy(origin)

    def _transport(self, origin: Origin, way: Way) -> httpx.AsyncHTTPTransport:
        proxy = None
        if via := self._proxy_for(origin, way):
            try:
                proxy = httpx.Proxy(via, ssl_context=self.context if via.startswith("https:") else None)
            except (ValueError, httpx.InvalidURL):
                raise httpx.ProxyError("Your proxy variable names no HTTP or SOCKS5 proxy.") from None
        try:
            context = self._context_for(way)
        except OSError as error:
            raise httpx.ConnectError(f"The program's client certificate cannot be read: {error}") from None
        return httpx.AsyncHTTPTransport(verify=context, proxy=proxy, socket_options=keep_alive_options())


class _Stream(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncIterable[bytes], close: Callable[[], Any] | None = None) -> None:
        self._chunks, self._close = chunks, close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._chunks)

    async def aclose(self) -> None:
        close, self._close = self._close, None
        if close:
            await close()


@lru_cache(maxsize=1024)
def _users_proxy(origin: Origin) -> str | None:
    """The user's proxy for an origin, by this process's own environment."""
    proxies = getproxies()
    via = proxies.get(origin.scheme) or proxies.get("all")
    if not via or proxy_bypass(f"{origin.host}:{origin.port}") or is_in_range(origin.host, proxies.get("no", "")):
        return None
    return via if "://" in via else f"http://{via}"
