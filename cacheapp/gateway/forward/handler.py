"""Answers one request from the program: a model call through the gateway, and any other untouched."""

import asyncio
import errno
import os
import re
import socket
import ssl
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import h11

from cacheapp.core.errors import CacheappError
from cacheapp.core.limits import MAX_BYTES
from cacheapp.gateway import intake, messages, probing, stand_ins
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.gateway.forward import hooked, placeholders
from cacheapp.gateway.forward.connection import Connection, Origin, splice
from cacheapp.gateway.forward.environment import BUNDLE_VARIABLES, OFFLINE_BUNDLE_VARIABLES
from cacheapp.gateway.forward.hooked import Handover
from cacheapp.gateway.forward.placeholders import Placeholders
from cacheapp.gateway.lookup import CacheLookup, Explain
from cacheapp.gateway.messages import Answer, CacheRequest, Head
from cacheapp.gateway.shared_calls import Subscriber
from cacheapp.gateway.upstream import AsyncUpstream, Headers, Outgoing
from cacheapp.providers import hosts, requests, responses, routes
from cacheapp.providers.base import Role
from cacheapp.providers.requests import Target
from cacheapp.runs.active import ActiveRun
from cacheapp.runs.record import MISS, RunCall
from cacheapp.stores.counted import CountedStore

if TYPE_CHECKING:
    from cacheapp.gateway.forward.outbound import Outbound

_ONE_HOP = {
    "connection",
    "keep-alive",
    "expect",
    "te",
    "upgrade",
    "http2-settings",
    "proxy-authorization",
    "proxy-connection",
}
_NEEDED = {"host", "content-length", "transfer-encoding"}
_DECODABLE = {"gzip", "deflate", "identity"}


@dataclass(frozen=True, slots=True)
class _Incoming:
    connection: Connection
    told: Handover
    sent: Outgoing
    """As the program sent it, without its body."""
    headers: dict[str, str]
    where: Target

    @property
    def origin(self) -> Origin:
        return self.told.origin

    def outgoing(self, body: bytes = b"") -> Outgoing:
        return self.sent._replace(headers=_end_to_end(self.sent.headers), body=body)


class Handler:
    def __init__(
        self,
        run: ActiveRun,
        store: CountedStore,
        explain: Explain,
        placeholders: Placeholders | None,
        budget: LocalBudget | None,
        *,
        write: bool,
    ) -> None:
        """An offline run has `placeholders`."""
        self._run, self._store, self._explain, self._write = run, store, explain, write
        self.offline, self.hosts, self.placeholders = run.header.flags.offline, run.hosts, placeholders
        self.budget = budget
        self.failures: Counter[str] = Counter()
        """Why providers could not be reached."""
        self.watch: Callable[[str], None] = lambda address: None
        """Has the hooks hand over every request to a host."""
        # A look-up on a disk takes less time than handing it to a thread. With rules, one may read the whole cache.
        self._looks_up_inline = store.store.is_on_disk and not run.rules
        self._stand_ins = stand_ins.of(run)
        self._outbound: Outbound | None = None
        self._loading = threading.Lock()

    @property
    def outbound(self) -> "Outbound":
        """Slow to load, and a replay never needs it."""
        with self._loading:
            if self._outbound is None:
                from cacheapp.gateway.forward.outbound import Outbound

                names = (*BUNDLE_VARIABLES, *OFFLINE_BUNDLE_VARIABLES)
                self._outbound = Outbound([os.environ.get(name, "") for name in names])
            return self._outbound

    async def handle(self, connection: Connection, request: h11.Request, told: Handover, target: bytes) -> None:
        origin, headers = told.origin, dict[str, str]()
        pairs = [(name.decode(), value.decode("latin-1")) for name, value in request.headers.raw_items()]
        pairs = hooked.as_sent(pairs, origin) if told.is_hooked else pairs
        for name, value in ((name.lower(), value) for name, value in pairs):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        sent = Outgoing(request.method.decode(), target.decode("latin-1"), pairs)
        where = requests.target(origin.url + sent.target)
        incoming = _Incoming(connection, told, sent, headers, where)
        if headers.get("upgrade", "").lower() not in ("", "h2c"):
            return await self._upgrade(incoming)
        is_watched = self.offline or where.address in self._stand_ins.hosts
        if self._is_passed(incoming) or not (is_watched or intake.may_be_kept(sent.method, where, self._run)):
            return await self._let_through(incoming, incoming.outgoing(), connection.body())
        body = bytearray()
        async for chunk in (rest := connection.body()):
            body += chunk
            if len(body) > MAX_BYTES:
                return await self._too_large(incoming, incoming.outgoing(bytes(body)), rest)
        return await self._look_into(incoming, incoming.outgoing(bytes(body)))

    async def _look_into(self, incoming: _Incoming, outgoing: Outgoing) -> None:
        connection, where, keyed_body = incoming.connection, incoming.where, outgoing.body
        if gathered := self._stand_ins.gather_upload(where, outgoing):
            if isinstance(gathered, Answer):
                return await _answer(connection, gathered)
            outgoing, keyed_body = gathered
            where = requests.target(incoming.origin.url + outgoing.target)
        keyed_body = self.placeholders.with_real_keys(keyed_body) if self.placeholders else keyed_body
        try:
            parsed = intake.recognise(outgoing.method, where, incoming.headers, keyed_body, self._run)
        except CacheappError as error:
            return await _answer(
                connection, messages.refusal(where.route and where.route.api, 400, error.code, str(error))
            )
        if parsed.api is None:
            return await self._other_request(incoming, outgoing)
        request = parsed.under(not self._run.header.flags.refresh, self._write, self.offline, self._run)
        return await self._model_call(
            incoming, replace(request, hints=incoming.told.hints, budget=self.budget), outgoing
        )

    async def _model_call(self, incoming: _Incoming, request: CacheRequest, outgoing: Outgoing) -> None:
        if not set(re.findall(r"[a-z*]{2,}|\*", outgoing.header("accept-encoding").lower())) <= _DECODABLE:
            outgoing = outgoing.with_headers({"accept-encoding": "gzip, deflate"})
        if probing.is_due(request):
            await probing.ask_server(request, self._upstream(incoming, intake.to_send(outgoing)))
        lookup, call = CacheLookup(request, self._store, self._explain), request.call
        if call and call.role is Role.CREATE:
            self.watch(incoming.where.address)
        is_guess = self.offline and outgoing.method == "GET" and not self._is_for_a_provider(incoming)
        if is_guess and not (await asyncio.to_thread(lookup.peek)).entry:
            return await self._other_request(incoming, outgoing)
        is_plain = call and call.role is Role.CALL and not call.stateful and not call.conversation
        if self._looks_up_inline and is_plain and (answer := lookup.replay_if_held()[0]):
            self._stand_ins.note_served(lookup.held)
            return await _answer(incoming.connection, answer)
        upstream = self._upstream(incoming, intake.to_send(outgoing, lookup.request.call))
        return await self._relay(incoming, Subscriber(self._run, lookup, upstream, claim=lookup.claim()))

    async def _other_request(self, incoming: _Incoming, outgoing: Outgoing) -> None:
        if self.placeholders:
            is_for_a_provider = self._is_for_a_provider(incoming)
            if answer := placeholders.offline_answer(
                incoming.where, outgoing, self.placeholders, to_provider=is_for_a_provider
            ):
                if answer.head.status != 200:
                    self.hosts.refused[incoming.where.address] += 1
                return await _answer(incoming.connection, answer)
        try:
            real = await self._stand_ins.with_live_ids(self._upstream(incoming, outgoing))
        except stand_ins.NotMade as refusal:
            return await _answer(incoming.connection, refusal.answer)
        except _network_errors() as error:
            return await self._unreachable(incoming, error)
        if real != outgoing:
            incoming = replace(incoming, told=incoming.told._replace(can_resend=False))
        return await self._let_through(incoming, real)

    async def _too_large(self, incoming: _Incoming, outgoing: Outgoing, rest: AsyncIterator[bytes]) -> None:
        where = incoming.where
        if not self._is_for_a_provider(incoming) and not (where.route and routes.is_only_a_model_route(where.path)):
            return await self._let_through(incoming, outgoing, rest)
        reason = "offline" if self.offline else "too-large"
        self._run.add(RunCall(self._run.now(), "", 0, MISS, reason, host=where.address))
        if not self.offline:
            return await self._let_through(incoming, outgoing, rest)
        refusal = messages.refusal(where.route and where.route.api, 412, "miss", "It is too large to cache.")
        return await _answer(incoming.connection, refusal)

    async def _relay(self, incoming: _Incoming, subscriber: Subscriber) -> None:
        connection, task = incoming.connection, asyncio.current_task()
        assert task is not None

        def give_up() -> None:
            subscriber.settle(delivered=False)
            task.cancel()

        connection.on_hang_up(give_up)
        try:
            try:
                head = await subscriber.anext()
            except _network_errors() as error:
                return await self._unreachable(incoming, error)
            assert isinstance(head, Head)
            if subscriber.has_all:
                return await _answer(connection, Answer(head, await _piece(subscriber) or b""))
            await connection.begin(head.status, head.raw_headers())
            while (chunk := await _piece(subscriber)) is not None:
                await connection.write(chunk)
            return await connection.end()
        finally:
            connection.on_hang_up(None)
            await asyncio.shield(subscriber.aleave())

    async def _let_through(
        self, incoming: _Incoming, outgoing: Outgoing, rest: AsyncIterator[bytes] | None = None
    ) -> None:
        """Have a hook send the request itself, or else pass it and its answer on as they come."""
        connection, task = incoming.connection, asyncio.current_task()
        assert task is not None
        is_asking = outgoing.method == "POST" and (self._is_for_a_provider(incoming) or intake.asks_a_model(outgoing))
        self.hosts.note_reached(incoming.where.address, may_cost=is_asking)
        if incoming.told.can_resend:
            return await hooked.hand_back(connection)
        connection.on_hang_up(task.cancel)
        try:
            try:
                response = await self.outbound.send(incoming.origin, outgoing, incoming.told.way, rest)
            except _network_errors() as error:
                return await self._unreachable(incoming, error, is_news=False)
            try:
                headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.headers.raw]
                await connection.begin(response.status_code, Outgoing("", "", _end_to_end(headers)).raw_headers())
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
        """Hand a WebSocket through, unless the client can make its call over HTTP."""
        origin, where, sent = incoming.origin, incoming.where, incoming.sent
        is_for_a_model = not self._is_passed(incoming) and (
            self._is_for_a_provider(incoming) or routes.is_only_a_model_route(where.path)
        )
        # OpenAI's own SDK does not fall back.
        if (
            is_for_a_model
            and where.route
            and where.route.api is responses.RESPONSES
            and not hosts.is_an_sdk(sent.header("user-agent"))
        ):
            return await _answer(
                incoming.connection, messages.refusal(None, 426, "websocket", "Use HTTP, which is cached.")
            )
        if is_for_a_model and self.offline:
            self.hosts.refused[where.address] += 1
            return await _answer(incoming.connection, placeholders.refusal(where))
        self.hosts.note_reached(where.address, may_cost=is_for_a_model)
        if incoming.told.can_resend:
            return await hooked.hand_back(incoming.connection)
        upstream = await self.outbound.connect(origin, incoming.told.way, secure=origin.scheme == "https")
        lines = [f"{name}: {value}" for name, value in sent.headers if not name.lower().startswith("proxy-")]
        head = "\r\n".join([f"{sent.method} {sent.target} HTTP/1.1", *lines, "", ""])
        upstream[1].write(head.encode("latin-1") + incoming.connection.unread())
        return await splice(incoming.connection.streams, upstream)

    async def _unreachable(self, incoming: _Incoming, error: Exception, *, is_news: bool = True) -> None:
        """A hook then tries for itself, and gets its own library's error. Any other client's connection breaks."""
        import httpx

        causes = _causes(error)
        if is_news and incoming.sent.method == "POST":
            told = [str(each) for each in causes if str(each)] or [type(error).__name__]
            self.failures[f"{incoming.where.address} could not be reached: {told[-1]:.300}"] += 1
        # The program may trust a certificate that we do not, and its own call would then pass the budget.
        may_succeed = self.budget and is_news and any(isinstance(each, ssl.SSLError) for each in causes)
        if may_succeed or not (incoming.told.is_hooked and isinstance(error, httpx.ConnectError | httpx.ProxyError)):
            raise ConnectionAbortedError from error
        await hooked.hand_back(incoming.connection, _error_code(causes))

    def _is_passed(self, incoming: _Incoming) -> bool:
        return self.hosts.is_passed(incoming.origin.host, incoming.origin.port)

    def _is_for_a_provider(self, incoming: _Incoming) -> bool:
        return intake.is_for_a_provider(incoming.where, incoming.headers, self._run)

    def _upstream(self, incoming: _Incoming, outgoing: Outgoing) -> AsyncUpstream:
        return AsyncUpstream(lambda each: self.outbound.send(incoming.origin, each, incoming.told.way), outgoing)


def _end_to_end(headers: Headers) -> Headers:
    """Without the headers that are about one connection."""
    named = {
        word.strip() for name, value in headers if name.lower() == "connection" for word in value.lower().split(",")
    }
    dropped = _ONE_HOP | (named - _NEEDED)
    return [pair for pair in headers if pair[0].lower() not in dropped]


async def _piece(subscriber: Subscriber) -> bytes | None:
    try:
        piece = await subscriber.anext()
    except _network_errors() as error:
        raise ConnectionAbortedError from error
    assert not isinstance(piece, Head)
    return piece


async def _answer(connection: Connection, answer: Answer) -> None:
    await connection.answer(answer.head.status, answer.head.raw_headers(), answer.body)


def _network_errors() -> tuple[type[Exception], ...]:
    import httpx

    return httpx.HTTPError, httpx.InvalidURL, OSError


def _causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error and error not in found:
        found.append(error)
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return found


def _error_code(causes: list[BaseException]) -> str:
    """The code that Node would have given the error."""
    for cause in reversed(causes):
        if isinstance(cause, ssl.SSLError | socket.gaierror):
            return "ENOTFOUND" if isinstance(cause, socket.gaierror) else "UNABLE_TO_VERIFY_LEAF_SIGNATURE"
        if isinstance(cause, OSError) and cause.errno and cause.errno in errno.errorcode:
            return errno.errorcode[cause.errno].removeprefix("WSA")
    return "ECONNREFUSED"
