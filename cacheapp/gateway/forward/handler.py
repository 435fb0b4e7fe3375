"""Answers one request from the program: a model call through the gateway, and any other untouched."""

import asyncio
import os
import re
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import h11

from cacheapp.core.errors import CacheappError
from cacheapp.core.limits import MAX_BYTES
from cacheapp.gateway import messages, probing
from cacheapp.gateway.attempt import Attempt, Explain
from cacheapp.gateway.forward import hooked
from cacheapp.gateway.forward.certificates import BUNDLE_VARIABLES
from cacheapp.gateway.forward.connection import Connection, Origin, RawHeaders, splice
from cacheapp.gateway.forward.hooked import Handover
from cacheapp.gateway.forward.hosts import ModelHosts
from cacheapp.gateway.messages import Answer, Head
from cacheapp.gateway.relay import Subscriber
from cacheapp.gateway.upstream import AsyncUpstream, Connect, Outgoing
from cacheapp.providers import requests
from cacheapp.providers.requests import ModelRequest, Target
from cacheapp.runs.active import ActiveRun
from cacheapp.runs.record import MISS, PASSED, REFUSED, RunCall
from cacheapp.stores.counted import CountedStore

if TYPE_CHECKING:
    from cacheapp.gateway.forward.outbound import Outbound

_ONE_HOP = re.compile(rb"connection|keep-alive|expect|proxy-(?:authorization|connection)").fullmatch
_DECODABLE = {"gzip", "deflate", "identity"}
# Ollama describes a model, and servers of open models split a text, in answer to a POST.
_READING_POST = re.compile(r".*/(?:api/show|tokenize|detokenize|tokenizer_info|apply-template)/?").fullmatch


@dataclass(frozen=True, slots=True)
class _Incoming:
    connection: Connection
    told: Handover
    method: bytes
    target: bytes
    raw_headers: RawHeaders
    headers: dict[str, str]
    where: Target

    @property
    def origin(self) -> Origin:
        return self.told.origin

    def outgoing(self, headers: RawHeaders, body: bytes = b"") -> Outgoing:
        pairs = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        return Outgoing(self.method.decode(), self.target.decode("latin-1"), pairs, body)


class Handler:
    def __init__(
        self, run: ActiveRun, store: CountedStore, explain: Explain, hosts: ModelHosts, *, write: bool
    ) -> None:
        self._run, self._store, self._explain, self._write = run, store, explain, write
        self.offline, self.hosts = run.header.flags.offline, hosts
        self.failures: Counter[str] = Counter()
        """Why providers could not be reached."""
        # A look-up on a disk takes less time than handing it to a thread. With rules, one may read the whole cache.
        self._looks_up_inline = store.store.is_on_disk and not run.rules
        self._outbound: Outbound | None = None
        self._loading = threading.Lock()

    @property
    def outbound(self) -> "Outbound":
        """Slow to load, and a replay never needs it."""
        with self._loading:
            if self._outbound is None:
                from cacheapp.gateway.forward.outbound import Outbound

                self._outbound = Outbound([os.environ.get(name, "") for name in BUNDLE_VARIABLES])
            return self._outbound

    def note_refused(self) -> None:
        self._run.note(REFUSED)

    async def handle(self, connection: Connection, request: h11.Request, told: Handover, target: bytes) -> None:
        origin, headers = told.origin, dict[str, str]()
        raw_headers = (
            hooked.as_sent(request.headers.raw_items(), origin) if told.is_hooked else request.headers.raw_items()
        )
        for name, value in ((name.decode().lower(), value.decode("latin-1")) for name, value in raw_headers):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        where = requests.target(origin.url + target.decode("latin-1"))
        incoming = _Incoming(connection, told, request.method, target, raw_headers, headers, where)
        if messages.is_model_call(request.method.decode(), where):
            self.hosts.add(origin.host, origin.port)
            return await self._model_call(incoming)
        is_upgrade = headers.get("upgrade", "").lower() not in ("", "h2c")
        if self.hosts.has(origin.host, origin.port):
            only_reads = request.method in (b"GET", b"HEAD", b"OPTIONS") or _READING_POST(where.path)
            if self.offline and (is_upgrade or not only_reads):
                self._run.note(REFUSED)
                message = "This is no model call, so it is never cached, and the run is offline."
                return await _answer(connection, messages.refusal(None, 412, "miss", message))
            self._run.note(PASSED)
        return await (self._upgrade(incoming) if is_upgrade else self._pass_on(incoming, connection.body()))

    async def _model_call(self, incoming: _Incoming) -> None:
        connection, where, body = incoming.connection, incoming.where, bytearray()
        api = where.route and where.route.api
        async for chunk in (rest := connection.body()):
            body += chunk
            if len(body) > MAX_BYTES:
                reason = "offline" if self.offline else "too-large"
                self._run.add(RunCall(self._run.now(), "", 0, MISS, reason, host=where.address))
                if self.offline:
                    return await _answer(connection, messages.refusal(api, 412, "miss", "It is too large to cache."))
                return await self._pass_on(incoming, _chunks(bytes(body), rest))
        data = bytes(body)
        try:
            # The program does not know of this cache. Libraries for streams send no-store or no-cache of their own.
            parsed = messages.parse_request(
                "POST", where, {**incoming.headers, "cache-control": ""}, data, None, self._run.keyed_headers
            )
        except CacheappError as error:
            return await _answer(connection, messages.refusal(api, 400, error.code, str(error)))
        request = parsed.under(not self._run.header.flags.refresh, self._write, self.offline, self._run)
        request = replace(request, hints=incoming.told.hints)
        if probing.is_due(request):
            with suppress(TimeoutError):
                async with asyncio.timeout(probing.SECONDS):
                    await probing.ask_server(
                        request, incoming.outgoing(_upstream_headers(incoming)), self._connect(incoming)
                    )
        attempt = Attempt(request, self._store, self._explain)
        if self._looks_up_inline and (answer := attempt.replay_if_held()[0]):
            return await _answer(connection, answer)
        upstream = AsyncUpstream(
            lambda: self._send(incoming, _upstream_headers(incoming, attempt.request.call), _chunks(data))
        )
        return await self._relay(incoming, Subscriber(self._run, attempt, upstream, claim=attempt.claim()))

    async def _relay(self, incoming: _Incoming, caller: Subscriber) -> None:
        connection, task = incoming.connection, asyncio.current_task()
        assert task is not None

        def give_up() -> None:
            caller.settle(delivered=False)
            task.cancel()

        connection.on_hang_up(give_up)
        try:
            try:
                head = await caller.anext()
            except _network_errors() as error:
                return await _answer(connection, self._unreachable(incoming, error))
            assert isinstance(head, Head)
            if caller.has_all:
                return await _answer(connection, Answer(head, await _piece(caller) or b""))
            await connection.begin(head.status, head.raw_headers())
            while (chunk := await _piece(caller)) is not None:
                await connection.write(chunk)
            return await connection.end()
        finally:
            connection.on_hang_up(None)
            await asyncio.shield(caller.aleave())

    async def _pass_on(self, incoming: _Incoming, body: AsyncIterator[bytes]) -> None:
        """Pass a request and its answer on as they come. A failure closes the connection, as it would have."""
        connection, task = incoming.connection, asyncio.current_task()
        assert task is not None
        headers = [pair for pair in incoming.raw_headers if not _ONE_HOP(pair[0].lower())]
        connection.on_hang_up(task.cancel)
        try:
            response = await self._send(incoming, headers, body)
            try:
                kept = [pair for pair in response.headers.raw if not _ONE_HOP(pair[0].lower())]
                await connection.begin(response.status_code, kept)
                async for chunk in response.aiter_raw():
                    await connection.write(chunk)
                await connection.end()
            finally:
                await response.aclose()
        except _network_errors() as error:
            raise ConnectionAbortedError from error
        finally:
            connection.on_hang_up(None)

    async def _upgrade(self, incoming: _Incoming) -> None:
        """Hand a WebSocket through."""
        origin = incoming.origin
        upstream = await self.outbound.connect(origin, secure=origin.scheme == "https")
        lines = [b"%s: %s" % pair for pair in incoming.raw_headers if not pair[0].lower().startswith(b"proxy-")]
        head = b"\r\n".join([b"%s %s HTTP/1.1" % (incoming.method, incoming.target), *lines, b"", b""])
        upstream[1].write(head + incoming.connection.unread())
        await splice(incoming.connection.streams, upstream)

    async def _send(self, incoming: _Incoming, headers: RawHeaders, body: AsyncIterator[bytes]) -> Any:
        return await self.outbound.send(
            incoming.origin, incoming.method, incoming.target, headers, body, incoming.told.way
        )

    def _connect(self, incoming: _Incoming) -> Connect:
        def send(outgoing: Outgoing) -> Any:
            headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in outgoing.headers]
            line = outgoing.method.encode(), outgoing.target.encode("latin-1")
            return self.outbound.send(incoming.origin, *line, headers, _chunks(outgoing.body), incoming.told.way)

        return lambda outgoing: AsyncUpstream(partial(send, outgoing))

    def _unreachable(self, incoming: _Incoming, error: Exception) -> Answer:
        causes = [str(each) for each in _causes(error) if str(each)]
        message = f"{incoming.where.address} could not be reached: {(causes or [type(error).__name__])[-1]:.300}"
        self.failures[message] += 1
        api = incoming.where.route and incoming.where.route.api
        return messages.refusal(api, 502, "upstream-failed", message, retry="CERTIFICATE" not in message)


def _upstream_headers(incoming: _Incoming, call: ModelRequest | None = None) -> RawHeaders:
    """The program's headers, less those for us, and asking for no compression that we cannot undo."""
    headers = [pair for pair in incoming.raw_headers if not _ONE_HOP(pair[0].lower())]
    to_proxy = messages.is_proxy_path(incoming.target.decode("latin-1"))
    dropped = ("cacheapp-draw", "cacheapp-scope") if to_proxy else messages.OWN_HEADERS
    headers = [pair for pair in headers if pair[0].lower().decode() not in dropped]
    if to_proxy and call:
        headers += [(name.encode(), value.encode()) for name, value in messages.headers_for_proxy(call)]
    if set(re.findall(r"[a-z*]{2,}|\*", incoming.headers.get("accept-encoding", "").lower())) <= _DECODABLE:
        return headers
    return [
        *(pair for pair in headers if pair[0].lower() != b"accept-encoding"),
        (b"accept-encoding", b"gzip, deflate"),
    ]


async def _piece(caller: Subscriber) -> bytes | None:
    try:
        piece = await caller.anext()
    except _network_errors() as error:
        raise ConnectionAbortedError from error
    assert not isinstance(piece, Head)
    return piece


async def _answer(connection: Connection, answer: Answer) -> None:
    await connection.answer(answer.head.status, answer.head.raw_headers(), answer.body)


async def _chunks(first: bytes, rest: AsyncIterator[bytes] | None = None) -> AsyncIterator[bytes]:
    yield first
    while rest and (chunk := await anext(rest, None)) is not None:
        yield chunk


def _network_errors() -> tuple[type[Exception], ...]:
    import httpx

    return httpx.HTTPError, httpx.InvalidURL, OSError


def _causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found
