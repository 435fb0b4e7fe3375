"""Transports that put a cache under any httpx or httpx2 client."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
import httpx2

from cacheapp.client.session import HasSession
from cacheapp.core.errors import AccessDenied, CacheappError, NotFound
from cacheapp.core.jsontext import Node
from cacheapp.gateway import messages, probing
from cacheapp.gateway.attempt import Attempt
from cacheapp.gateway.claims import NO_CLAIM
from cacheapp.gateway.messages import CacheRequest, Head
from cacheapp.gateway.relay import Subscriber
from cacheapp.gateway.upstream import AsyncUpstream, BlockingUpstream, Connect, Outgoing, UpstreamCall, run_to_end
from cacheapp.hook import callers
from cacheapp.providers import requests
from cacheapp.providers.requests import ModelRequest
from cacheapp.runs.draws import Hints
from cacheapp.system import network


class _Transport:
    _client_class: str
    _upstream_class: Callable[[Any], UpstreamCall]

    def __init__(self, cache: HasSession, transport: Any = None, **options: Any) -> None:
        """A miss goes to `transport`, or else out through a client with these `options`, such as `verify`."""
        self._session = cache._session
        self._options = {**options, "transport": transport}
        self._clients: dict[str, Any] = {}

    def _inner(self, request: Any) -> Any:
        """The client that sends a miss. A bare transport would not honour HTTPS_PROXY and its kin."""
        library = _library(request)
        if library.__name__ not in self._clients:
            options = {"limits": library.Limits(max_connections=1000, max_keepalive_connections=100), **self._options}
            if (
                library is httpx
                and options.get("trust_env", True)
                and not (options["transport"] or options.get("cert"))
            ):
                # httpx2 trusts the system's store by itself.
                options.setdefault("verify", network.client_context())
            self._clients.setdefault(library.__name__, getattr(library, self._client_class)(**options))
        return self._clients[library.__name__]

    def _send(self, request: Any, call: ModelRequest | None = None) -> Any:
        """Gives the streamed response, or in an event loop something to await for it."""
        headers = request.headers.copy()
        if not messages.is_proxy_path(request.url.path):
            for name in (*messages.OWN_HEADERS, "cache-control"):
                headers.pop(name, None)
        elif call and (call.draw or call.context):
            headers.update(dict(messages.headers_for_proxy(call)))
        elif draw := self._session.draw:
            headers.setdefault("cacheapp-draw", str(draw))
        parts = {"headers": headers, "stream": request.stream, "extensions": request.extensions}
        return self._inner(request).send(_library(request).Request(request.method, request.url, **parts), stream=True)

    def _connect(self, request: Any, seconds: float | None = None) -> Connect:
        """Makes other calls to a request's host."""

        def send(outgoing: Outgoing) -> Any:
            url = request.url.copy_with(raw_path=outgoing.target.encode("latin-1"))
            headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in outgoing.headers]
            timeout = {"timeout": dict.fromkeys(("connect", "read", "write", "pool"), seconds)} if seconds else {}
            parts = {"headers": headers, "content": outgoing.body, "extensions": request.extensions | timeout}
            return self._send(_library(request).Request(outgoing.method, url, **parts))

        return lambda outgoing: self._upstream_class(partial(send, outgoing))

    def _is_probe_due(self, parsed: CacheRequest) -> bool:
        """A mock or an app in this process is no server."""
        is_in_process = type(self._options["transport"]).__name__.startswith(("Mock", "ASGI", "WSGI"))
        return not is_in_process and probing.is_due(parsed)

    def _wants_body(self, request: Any) -> bool:
        return self._session.store is not None and messages.is_model_call(request.method, _target(request))

    def _parse(self, request: Any, body: bytes) -> CacheRequest:
        mode, run = self._session.mode, self._session.run
        more_headers = run.keyed_headers if run else ()
        where, draw = _target(request), self._session.draw
        parsed = messages.parse_request(request.method, where, request.headers, body, draw, more_headers)
        parsed = parsed.under(mode.read, mode.write, mode.offline, run)
        return replace(parsed, hints=Hints.from_json(Node(callers.hints(run.outside)))) if run else parsed

    def _caller(self, request: Any, parsed: CacheRequest) -> Subscriber:
        self._session.raise_deferred()
        attempt = Attempt(parsed, self._session.counted_store(), self._session.explain)
        patience = request.extensions.get("timeout", {}).get("read")
        claim = attempt.claim() if parsed.run else NO_CLAIM
        call = self._upstream_class(lambda: self._send(request, attempt.request.call))
        return Subscriber(self._session, attempt, call, patience=patience, claim=claim)

    def _passes_through(self, parsed: CacheRequest) -> bool:
        if self._session.store is None:
            return True
        if parsed.bypass and parsed.run and not parsed.offline:
            Attempt(parsed, self._session.counted_store()).end(delivered=False)
        return bool(parsed.bypass and not parsed.offline)


class CacheTransport(_Transport, httpx.BaseTransport, httpx2.BaseTransport):
    """For a `Client` of httpx or httpx2: `Client(transport=CacheTransport(cache))`."""

    _client_class, _upstream_class = "Client", BlockingUpstream

    def handle_request(self, request: Any) -> Any:
        caller = None
        try:
            parsed = self._parse(request, request.read() if self._wants_body(request) else b"")
            if self._passes_through(parsed):
                return _passed_through(request, parsed, self._send(request))
            if self._is_probe_due(parsed):
                connect = self._connect(request, probing.SECONDS)
                run_to_end(probing.ask_server(parsed, _outgoing(request), connect, blocking=True))
            caller = self._caller(request, parsed)
            with _own_errors(request):
                return _response(request, caller.next(), _Body(caller, request))
        except BaseException as error:
            if caller:
                caller.leave()
            return _refused(request, error)

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()


class AsyncCacheTransport(_Transport, httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport):
    """For an `AsyncClient` of httpx or httpx2, under asyncio."""

    _client_class, _upstream_class = "AsyncClient", AsyncUpstream

    async def handle_async_request(self, request: Any) -> Any:
        caller = None
        try:
            parsed = self._parse(request, await request.aread() if self._wants_body(request) else b"")
            if self._passes_through(parsed):
                return _passed_through(request, parsed, await self._send(request))
            if self._is_probe_due(parsed):
                await probing.ask_server(parsed, _outgoing(request), self._connect(request, probing.SECONDS))
            caller = self._caller(request, parsed)
            with _own_errors(request):
                return _response(request, await caller.anext(), _Body(caller, request))
        except BaseException as error:
            if caller:
                await caller.aleave()
            return _refused(request, error)

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].aclose()


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, caller: Subscriber, request: Any) -> None:
        self._caller, self._request = caller, request

    def __iter__(self) -> Iterator[bytes]:
        try:
            with _own_errors(self._request):
                while isinstance(chunk := self._caller.next(), bytes):
                    yield chunk
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            with _own_errors(self._request):
                while isinstance(chunk := await self._caller.anext(), bytes):
                    yield chunk
        finally:
            await self.aclose()

    def close(self) -> None:
        self._caller.leave()

    async def aclose(self) -> None:
        await self._caller.aleave()


def _library(value: object) -> Any:
    """httpx or httpx2, whichever made the request. Each takes only its own responses and errors."""
    return httpx2 if isinstance(value, httpx2.Request) else httpx


def _target(request: Any) -> requests.Target:
    return requests.target(str(request.url))


def _outgoing(request: Any, body: bytes = b"") -> Outgoing:
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers.raw]
    return Outgoing(request.method, request.url.raw_path.decode("latin-1"), headers, body)


def _response(request: Any, head: object, body: _Body) -> Any:
    assert isinstance(head, Head)
    return _library(request).Response(head.status, headers=head.raw_headers(), stream=body)


def _passed_through(request: Any, parsed: CacheRequest, response: Any) -> Any:
    headers = (
        [*response.headers.raw, (b"cache-status", messages.forwarded_status(parsed).encode())]
        if parsed.bypass
        else None
    )
    parts = {"headers": headers or response.headers, "stream": response.stream, "extensions": response.extensions}
    return _library(request).Response(response.status_code, **parts)


def _refused(request: Any, error: BaseException) -> Any:
    """Turn one of our errors into a response. An SDK would retry an exception, and hide its message."""
    if not isinstance(error, CacheappError):
        raise error
    status = 403 if isinstance(error, AccessDenied) else 404 if isinstance(error, NotFound) else 400
    route = _target(request).route
    head, body = messages.refusal(route and route.api, status, error.code, str(error))
    return _library(request).Response(head.status, headers=head.raw_headers(), content=body)


@contextmanager
def _own_errors(request: Any) -> Iterator[None]:
    """Raise errors as the request's own library does. A shared call may have been made with the other."""
    library = _library(request)
    try:
        yield
    except TimeoutError as error:
        raise library.ReadTimeout("The call that this one shared did not answer in time.") from error
    except (httpx.HTTPError, httpx2.HTTPError, ConnectionAbortedError) as error:
        if isinstance(error, library.HTTPError):
            raise
        raise getattr(library, type(error).__name__, library.ReadError)(str(error)) from error
