"""Transports that put a cache under any httpx or httpx2 client."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import httpx
import httpx2

from cacheapp.client.session import HasSession
from cacheapp.core.errors import AccessDenied, CacheappError, NotFound
from cacheapp.core.jsontext import Node
from cacheapp.gateway import intake, messages, probing, stand_ins
from cacheapp.gateway.claims import NO_CLAIM
from cacheapp.gateway.lookup import CacheLookup
from cacheapp.gateway.messages import Answer, CacheRequest, Head
from cacheapp.gateway.shared_calls import SharedCall, Subscriber
from cacheapp.gateway.upstream import AsyncUpstream, BlockingUpstream, Outgoing, UpstreamCall, run_to_end
from cacheapp.hook import callers
from cacheapp.providers import hosts, requests
from cacheapp.providers.requests import ModelRequest
from cacheapp.runs.draws import Hints
from cacheapp.system import network


class _Transport:
    _client_class: str
    _upstream_class: Callable[[Any, Outgoing], UpstreamCall]

    def __init__(self, cache: HasSession, transport: Any = None, **options: Any) -> None:
        """A miss goes to `transport`, or else out through a client with these `options`, such as `verify`."""
        self._session = cache._session
        self._options = {**options, "transport": transport}
        self._clients: dict[str, Any] = {}
        self._own_calls = WeakValueDictionary[int, SharedCall]()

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

    def _send(self, request: Any) -> Any:
        """Pass a request on as it is. Gives the streamed response, or in an event loop something to await for it."""
        parts = {"stream": request.stream, "extensions": request.extensions}
        headers = self._to_send(_outgoing(request)).raw_headers()
        return self._inner(request).send(
            _library(request).Request(request.method, request.url, headers=headers, **parts), stream=True
        )

    def _to_send(self, outgoing: Outgoing, call: ModelRequest | None = None) -> Outgoing:
        if not hosts.is_proxy_path(outgoing.target):
            return intake.to_send(outgoing)
        if (draw := self._session.draw) and not (call or outgoing.header("cacheapp-draw")):
            return outgoing.with_headers({"cacheapp-draw": str(draw)})
        return intake.to_send(outgoing, call)

    def _upstream(self, request: Any, outgoing: Outgoing, seconds: float | None = None) -> UpstreamCall:
        """A call to a request's host, with its timeout or with these `seconds`."""

        def send(each: Outgoing) -> Any:
            made = _rewritten(request, each.with_headers({"transfer-encoding": None}))
            if seconds:
                made.extensions = {
                    **made.extensions,
                    "timeout": dict.fromkeys(("connect", "read", "write", "pool"), seconds),
                }
            return self._inner(request).send(made, stream=True)

        return self._upstream_class(send, outgoing)

    def _is_probe_due(self, parsed: CacheRequest) -> bool:
        """A mock or an app in this process is no server."""
        is_in_process = type(self._options["transport"]).__name__.startswith(("Mock", "ASGI", "WSGI"))
        return not is_in_process and probing.is_due(parsed)

    def _wants_body(self, request: Any) -> bool:
        run, where = self._session.run, _target(request)
        is_watched = run is not None and where.address in stand_ins.of(run).hosts
        return self._session.store is not None and (is_watched or intake.may_be_kept(request.method, where, run))

    def _take(self, request: Any, body: bytes) -> Answer | tuple[CacheRequest, Outgoing]:
        mode, run = self._session.mode, self._session.run
        where, outgoing = _target(request), _outgoing(request, body)
        if run and (gathered := stand_ins.of(run).gather_upload(where, outgoing)):
            if isinstance(gathered, Answer):
                return gathered
            outgoing, body = gathered
            where = requests.target(f"{where.scheme}://{where.address}{outgoing.target}")
        parsed = intake.recognise(request.method, where, request.headers, body, run, self._session.draw)
        parsed = parsed.under(mode.read, mode.write, mode.offline, run)
        return replace(parsed, hints=Hints.from_json(Node(callers.hints(run.outside)))) if run else parsed, outgoing

    def _subscriber(self, request: Any, parsed: CacheRequest, outgoing: Outgoing) -> Subscriber:
        self._session.raise_deferred()
        lookup = CacheLookup(parsed, self._session.counted_store(), self._session.explain)
        patience = request.extensions.get("timeout", {}).get("read")
        claim = lookup.claim() if parsed.run else NO_CLAIM
        upstream = self._upstream(request, self._to_send(outgoing, lookup.request.call))
        subscriber = Subscriber(self._session, lookup, upstream, patience=patience, claim=claim)
        if call := subscriber.own_call:
            self._own_calls[id(call)] = call
        return subscriber

    def _clients_to_close(self) -> Iterator[Any]:
        """While other callers read a call that was made here, its connection is left to the garbage collector."""
        calls = filter(None, (each() for each in self._own_calls.valuerefs()))
        is_in_use = any(call.has_followers and call.readers for call in calls)
        while self._clients:
            client = self._clients.popitem()[1]
            if not is_in_use:
                yield client

    def _passes_through(self, request: Any, parsed: CacheRequest) -> bool:
        if self._session.store is None or not parsed.bypass:
            return self._session.store is None
        where, run = _target(request), parsed.run
        is_for_a_provider = bool(parsed.api) or intake.is_for_a_provider(where, request.headers, run)
        # Offline, only what has shown itself to be the program's own goes out.
        passes = not parsed.offline or not (is_for_a_provider or where.route is None)
        if run and passes:
            run.hosts.note_reached(where.address, may_cost=is_for_a_provider and request.method == "POST")
            CacheLookup(parsed, self._session.counted_store()).end(delivered=False)
        elif run:
            run.hosts.refused[where.address] += 1
        return passes

    def _may_name_stand_ins(self, request: Any, parsed: CacheRequest) -> bool:
        return parsed.run is not None and _target(request).address in stand_ins.of(parsed.run).hosts


class CacheTransport(_Transport, httpx.BaseTransport, httpx2.BaseTransport):
    """For a `Client` of httpx or httpx2: `Client(transport=CacheTransport(cache))`."""

    _client_class, _upstream_class = "Client", BlockingUpstream

    def handle_request(self, request: Any) -> Any:
        subscriber = None
        try:
            taken = self._take(request, request.read() if self._wants_body(request) else b"")
            if isinstance(taken, Answer):
                return _whole(request, taken)
            parsed, outgoing = taken
            if self._passes_through(request, parsed):
                if parsed.run and self._may_name_stand_ins(request, parsed):
                    real = run_to_end(stand_ins.of(parsed.run).with_live_ids(self._upstream(request, outgoing)))
                    request = _rewritten(request, real)
                return _passed_through(request, parsed, self._send(request))
            if self._is_probe_due(parsed):
                asking = self._upstream(request, self._to_send(outgoing), probing.SECONDS)
                run_to_end(probing.ask_server(parsed, asking, blocking=True))
            subscriber = self._subscriber(request, parsed, outgoing)
            with _own_errors(request):
                return _response(request, subscriber.next(), _Body(subscriber, request))
        except BaseException as error:
            if subscriber:
                subscriber.leave()
            return _refused(request, error)

    def close(self) -> None:
        for client in self._clients_to_close():
            client.close()


class AsyncCacheTransport(_Transport, httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport):
    """For an `AsyncClient` of httpx or httpx2, under asyncio."""

    _client_class, _upstream_class = "AsyncClient", AsyncUpstream

    async def handle_async_request(self, request: Any) -> Any:
        subscriber = None
        try:
            taken = self._take(request, await request.aread() if self._wants_body(request) else b"")
            if isinstance(taken, Answer):
                return _whole(request, taken)
            parsed, outgoing = taken
            if self._passes_through(request, parsed):
                if parsed.run and self._may_name_stand_ins(request, parsed):
                    real = await stand_ins.of(parsed.run).with_live_ids(self._upstream(request, outgoing))
                    request = _rewritten(request, real)
                return _passed_through(request, parsed, await self._send(request))
            if self._is_probe_due(parsed):
                await probing.ask_server(parsed, self._upstream(request, self._to_send(outgoing), probing.SECONDS))
            subscriber = self._subscriber(request, parsed, outgoing)
            with _own_errors(request):
                return _response(request, await subscriber.anext(), _Body(subscriber, request))
        except BaseException as error:
            if subscriber:
                await subscriber.aleave()
            return _refused(request, error)

    async def aclose(self) -> None:
        for client in self._clients_to_close():
            await client.aclose()


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, subscriber: Subscriber, request: Any) -> None:
        self._subscriber, self._request = subscriber, request

    def __iter__(self) -> Iterator[bytes]:
        try:
            with _own_errors(self._request):
                while isinstance(chunk := self._subscriber.next(), bytes):
                    yield chunk
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            with _own_errors(self._request):
                while isinstance(chunk := await self._subscriber.anext(), bytes):
                    yield chunk
        finally:
            await self.aclose()

    def close(self) -> None:
        self._subscriber.leave()

    async def aclose(self) -> None:
        await self._subscriber.aleave()


def _library(value: object) -> Any:
    """httpx or httpx2, whichever made the request. Each takes only its own responses and errors."""
    return httpx2 if isinstance(value, httpx2.Request) else httpx


def _target(request: Any) -> requests.Target:
    return requests.target(str(request.url))


def _outgoing(request: Any, body: bytes = b"") -> Outgoing:
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers.raw]
    return Outgoing(request.method, request.url.raw_path.decode("latin-1"), headers, body)


def _rewritten(request: Any, outgoing: Outgoing) -> Any:
    url = request.url.copy_with(raw_path=outgoing.target.encode("latin-1"))
    parts = {"headers": outgoing.raw_headers(), "content": outgoing.body, "extensions": request.extensions}
    return _library(request).Request(outgoing.method, url, **parts)


def _whole(request: Any, answer: Answer) -> Any:
    return _library(request).Response(answer.head.status, headers=answer.head.raw_headers(), content=answer.body)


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
    if isinstance(error, stand_ins.NotMade):
        return _whole(request, error.answer)
    if not isinstance(error, CacheappError):
        raise error
    status = 403 if isinstance(error, AccessDenied) else 404 if isinstance(error, NotFound) else 400
    route = _target(request).route
    return _whole(request, messages.refusal(route and route.api, status, error.code, str(error)))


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
