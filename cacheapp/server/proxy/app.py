"""Answers one request to the proxy: at once from the cache, or else by a call that waits in the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import cache as memoised
from functools import partial
from typing import Any, NamedTuple

import httpx
from django.conf import settings
from django.db import DatabaseError

from cacheapp import providers
from cacheapp.core.bounded import large_body_lock
from cacheapp.core.errors import AccessDenied, CacheappError
from cacheapp.gateway import messages
from cacheapp.gateway.claims import NO_CLAIM
from cacheapp.gateway.forward.connection import Origin
from cacheapp.gateway.forward.outbound import Outbound
from cacheapp.gateway.lookup import CacheLookup
from cacheapp.gateway.messages import Answer, CacheRequest, Head
from cacheapp.gateway.shared_calls import Subscriber
from cacheapp.gateway.upstream import AsyncUpstream, Outgoing
from cacheapp.providers import eventstream, requests, streams
from cacheapp.providers.base import Api
from cacheapp.providers.chat import CHAT
from cacheapp.server import problems
from cacheapp.server.auth import tokens
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches import registry
from cacheapp.server.http_call import HttpCall
from cacheapp.server.models import RegisteredCache
from cacheapp.server.proxy import forwarding, repeats, runs, upstreams
from cacheapp.server.proxy.forwarding import ProxyRequest, UpstreamRequest
from cacheapp.server.proxy.upstreams import KnownUpstream
from cacheapp.server.stats.budgets import TokenBudget
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.counted import CountedStore
from cacheapp.system.event_loop import here_or_on_thread, refuse_to_wait

RUN_HEADER = "cacheapp-run"
Failure = CacheappError | DatabaseError

_NETWORK_ERRORS = (httpx.HTTPError, OSError)
_RETRY_SECONDS = 2
_QUICK_BYTES = 64 * 1024
# A call's start and its end each take a millisecond or two. With a pause after each, a flood of them holds up no hit.
_PAUSE_SECONDS, _FLOOD = 0.002, 8


class Authorised(NamedTuple):
    incoming: ProxyRequest
    actor: Actor
    cache: RegisteredCache
    upstream: KnownUpstream


class Miss(NamedTuple):
    """A request that may go upstream."""

    request: CacheRequest
    store: CountedStore
    prepared: UpstreamRequest
    authorised: Authorised
    needs_claim: bool


async def serve(call: HttpCall) -> None:
    incoming = ProxyRequest.of(call)
    try:
        authorised = await here_or_on_thread(_authorise, incoming)
        found = await here_or_on_thread(_look_up, authorised, await call.body())
    except (CacheappError, DatabaseError) as error:
        found = _refusal(incoming, error)
    if isinstance(found, Answer):
        return await call.answer(found.head.status, _headers_of(found.head), found.body)
    relaying, leaving = asyncio.create_task(_relay(found, call)), asyncio.create_task(call.wait_until_gone())
    await asyncio.wait([relaying, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    relaying.cancel()
    with suppress(asyncio.CancelledError):
        await relaying
    return None


async def _relay(miss: Miss, call: HttpCall) -> None:
    """An answer that is left without its end breaks the connection, so the client sees that it is not whole."""
    with suppress(ConnectionAbortedError):
        async with aclosing(_forward(miss)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Answer):
                    return await call.answer(piece.head.status, _headers_of(piece.head), piece.body)
                await (call.begin(piece.status, _headers_of(piece)) if isinstance(piece, Head) else call.write(piece))
        await call.write(b"", is_last=True)
    return None


def _authorise(incoming: ProxyRequest) -> Authorised:
    """Check the token, the cache and the upstream, before the body is read."""
    actor = tokens.authenticate(incoming.token())
    ledger.token_used(actor)
    return Authorised(incoming, actor, registry.recent(actor, incoming.cache), upstreams.recent(incoming.upstream))


def _look_up(authorised: Authorised, body: bytes) -> Answer | Miss:
    """A miss is not counted yet: the gateway looks it up again, when it knows that no other call is under way."""
    incoming, actor, cache, upstream = authorised
    store, name = registry.counted_store(actor, cache), incoming.headers.get(RUN_HEADER)
    if name is not None or len(body) > _QUICK_BYTES:
        refuse_to_wait()
    with large_body_lock(len(body)):
        where = requests.target(incoming.url_under(upstream.url))
        request = messages.parse_request(incoming.method, where, incoming.headers, body)
    if name is not None:
        request, store = replace(request, run=runs.named(actor, cache, name)), replace(store, as_seen=True)
    lookup = CacheLookup(request, store, partial(runs.explain_now, cache, request.run))
    hit, event = lookup.replay_if_held()
    if hit:
        repeats.count(actor, cache, request)
        return hit
    if request.offline or not actor.can_write:
        refuse_to_wait()
        if event:
            lookup.look_up(event)
        if event and event.error:
            raise event.error
        if request.offline:
            refusal = lookup.refuse()
            lookup.end(delivered=False)
            return refusal
        raise AccessDenied(f"The reply is not cached, and the token {actor.name} has the read role: it gets hits only.")
    with large_body_lock(len(body)):
        prepared = forwarding.prepare(incoming, body, request, upstream, cache)
    if prepared.server_key:
        request = replace(request, credentials=frozenset([prepared.server_key]), budget=TokenBudget(actor))
    repeats.count(actor, cache, request)
    return Miss(request, store, prepared, authorised, settings.HAS_OTHER_WORKERS and not (event and event.error))


def _refusal(incoming: ProxyRequest, error: Failure) -> Answer:
    """The API is guessed from the caller's part of the path, since the upstream may be the thing that is wrong."""
    failure = problems.as_ours(error)
    status = 400 if failure.code == "invalid" else problems.STATUSES.get(failure.code, 503)
    found = next(filter(None, (providers.route(start + incoming.path) for start in ("", "/v1", "/api"))), None)
    return messages.refusal(found and found.api, status, failure.code, str(failure))


def _headers_of(head: Head) -> list[tuple[str, str]]:
    return [*head.all_headers(), ("cache-control", "no-store")]


@dataclass(slots=True)
class _Calls:
    """This worker's calls in flight."""

    outbound: Outbound
    starting: asyncio.Lock
    ending: asyncio.Lock
    count: int = 0

    async def pause(self, turn: asyncio.Lock) -> None:
        async with turn:
            await asyncio.sleep(_PAUSE_SECONDS if self.count > _FLOOD else 0)


@memoised
def _calls() -> _Calls:
    timeout = httpx.Timeout(settings.UPSTREAM_TIMEOUT, connect=min(30, settings.UPSTREAM_TIMEOUT))
    return _Calls(Outbound(timeout=timeout, direct_loopback=True), asyncio.Lock(), asyncio.Lock())


async def _forward(miss: Miss) -> AsyncGenerator[Answer | Head | bytes, None]:
    """Gives a whole answer, or a head and then chunks. Closing or cancelling it frees the call and its slot.

    It raises `ConnectionAbortedError` where only a broken connection can tell the client that a body is not whole.
    """
    calls, request = _calls(), miss.request
    if calls.count >= settings.UPSTREAM_CALLS:
        message = f"{settings.UPSTREAM_CALLS:,} calls are in flight, which is the limit. Try again shortly."
        busy = messages.refusal(request.api, 429, "busy", message, retry=True)
        busy.head.headers.append(("retry-after", str(_RETRY_SECONDS)))
        yield busy
        return
    calls.count, caller = calls.count + 1, None
    try:
        await calls.pause(calls.starting)
        lookup = CacheLookup(request, miss.store)
        claim = lookup.claim() if miss.needs_claim else NO_CLAIM
        upstream = AsyncUpstream(partial(_send, calls, miss.prepared.origin), miss.prepared.outgoing)
        caller = Subscriber(miss.authorised.cache.pk, lookup, upstream, claim=claim)
        async for piece in _pieces(caller, miss):
            yield piece
    finally:
        calls.count -= 1
        if caller:
            await asyncio.shield(caller.aleave())


async def _pieces(caller: Subscriber, miss: Miss) -> AsyncIterator[Answer | Head | bytes]:
    api, name, without_key = miss.request.api, miss.authorised.upstream.name, miss.prepared.without_key
    try:
        head = await caller.anext()
    except _NETWORK_ERRORS as error:
        yield _failure(api, name, error)
        return
    assert isinstance(head, Head)
    head = head._replace(headers=forwarding.returned_headers(head.headers))
    if 300 <= head.status < 400:
        message = f"The upstream {name} answered {head.status}, and the proxy follows no redirect."
        yield messages.refusal(api, 502, "redirect", message)
        return
    if caller.has_all:
        body = await caller.anext()
        yield Answer(head, without_key(body if isinstance(body, bytes) else b""))
        return
    yield head
    tail = b"\n\n"
    try:
        while isinstance(chunk := await caller.anext(), bytes):
            tail = (tail + chunk[-4:])[-4:]
            yield without_key(chunk)
    except _NETWORK_ERRORS as error:
        event = streams.error_event(api or CHAT, head.content_type, _failure(api, name, error).body)
        if streams.media_type(head.content_type) == eventstream.MEDIA_TYPE or not event:
            raise ConnectionAbortedError(f"The upstream {name} broke off its answer.") from None
        yield event if streams.ends_an_event(head.content_type, tail) else b"\n\n" + event


async def _send(calls: _Calls, origin: Origin, outgoing: Outgoing) -> Any:
    response = await calls.outbound.send(origin, outgoing)
    try:
        await calls.pause(calls.ending)
    except asyncio.CancelledError:
        await response.aclose()
        raise
    return response


def _failure(api: Api | None, upstream: str, error: Exception) -> Answer:
    """The answer for a failed call. Only the kind of the error is told, since its text can quote a header."""
    if isinstance(error, httpx.TimeoutException):
        message = f"The upstream {upstream} did not answer in time."
        return messages.refusal(api, 504, "upstream-timeout", message, retry=True)
    message = f"The connection to the upstream {upstream} failed ({type(error).__name__})."
    return messages.refusal(api, 502, "upstream-failed", message, retry=True)
