"""Answers one request to the proxy."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from wsgiref.types import StartResponse, WSGIEnvironment

import httpx
from django.conf import settings
from django.db import DatabaseError

from cacheapp import providers
from cacheapp.core.errors import AccessDenied, CacheappError
from cacheapp.gateway import messages
from cacheapp.gateway.attempt import Attempt
from cacheapp.gateway.messages import Answer, Head
from cacheapp.gateway.relay import Caller
from cacheapp.gateway.upstream import BlockingUpstream
from cacheapp.providers import eventstream, requests, streams
from cacheapp.providers.base import Api
from cacheapp.providers.chat import CHAT
from cacheapp.server import middleware, problems
from cacheapp.server.auth import tokens
from cacheapp.server.caches import registry, runs
from cacheapp.server.middleware import read_body
from cacheapp.server.proxy import forwarding, upstreams
from cacheapp.server.proxy.forwarding import ProxyRequest
from cacheapp.server.stats.ledger import ledger

# Each call holds a thread. There are more threads than this, so hits and pages always find one.
_calls = threading.BoundedSemaphore(settings.UPSTREAM_CALLS)
_RETRY_SECONDS = 2
RUN_HEADER = "cacheapp-run"


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    incoming = ProxyRequest.of(environ)
    try:
        result = _answer(incoming, environ)
    except (CacheappError, DatabaseError) as error:
        failure = problems.as_ours(error)
        status = 400 if failure.code == "invalid" else problems.STATUSES.get(failure.code, 503)
        result = messages.refusal(_api(incoming), status, failure.code, str(failure))
    middleware.begin(start_response, result.head.status, [*result.head.all_headers(), ("cache-control", "no-store")])
    return [result.body] if isinstance(result, Answer) else result


def _answer(incoming: ProxyRequest, environ: WSGIEnvironment) -> "Answer | _Stream":
    actor = tokens.authenticate(incoming.token())
    ledger.token_used(actor)
    cache, upstream = registry.recent(actor, incoming.cache), upstreams.recent(incoming.upstream)
    store = registry.counted(actor, cache)
    where, body = requests.target(incoming.url_under(upstream.url)), read_body(environ)
    request = messages.parse_request(incoming.method, where, incoming.headers, body)
    if (name := incoming.headers.get(RUN_HEADER)) is not None:
        request, store = replace(request, run=runs.on_proxy(actor, cache, name)), replace(store, as_seen=True)
    explain = partial(runs.explain_now, cache, request.run)
    # A hit takes no slot. A miss that may call the model is looked up again, and counted, by the gateway.
    attempt = Attempt(request, store, explain)
    hit, event = attempt.replay_if_held()
    if hit:
        return hit
    if request.offline or not actor.can_write:
        if event:
            attempt.look_up(event)
        if event and event.error:
            raise event.error
        if request.offline:
            refusal = attempt.refuse()
            attempt.end(delivered=False)
            return refusal
        raise AccessDenied(f"The reply is not cached, and the token {actor.name} has the read role: it gets hits only.")
    prepared = forwarding.prepare(incoming, body, request, upstream, cache)
    if prepared.server_key:
        request = replace(request, credentials=frozenset([prepared.server_key]))
    if not _calls.acquire(blocking=False):
        message = f"{settings.UPSTREAM_CALLS} calls are in flight, which is the limit. Try again shortly."
        busy = messages.refusal(request.api, 429, "busy", message, retry=True)
        busy.head.headers.append(("retry-after", str(_RETRY_SECONDS)))
        return busy
    caller = Caller(cache.pk, Attempt(request, store), BlockingUpstream(prepared.send))
    return _Stream(caller, prepared, request.api, upstream.name).begin()


class _Stream:
    """A call to an upstream, as a WSGI body. The server closes it when the client leaves."""

    head: Head

    def __init__(self, caller: Caller, prepared: forwarding.UpstreamRequest, api: Api | None, upstream: str) -> None:
        self._caller, self._prepared, self._api, self._upstream = caller, prepared, api, upstream
        self._open = True

    def begin(self) -> "Answer | _Stream":
        try:
            head = self._caller.next()
        except BaseException as error:
            self.close()
            if not isinstance(error, httpx.HTTPError):
                raise
            return self._failure(error)
        assert isinstance(head, Head)
        self.head = head._replace(headers=forwarding.returned_headers(head.headers))
        if 300 <= head.status < 400:
            self.close()
            message = f"The upstream {self._upstream} answered {head.status}, and the proxy follows no redirect."
            return messages.refusal(self._api, 502, "redirect", message)
        return Answer(self.head, b"".join(self)) if self._caller.has_all else self

    def __iter__(self) -> Iterator[bytes]:
        # An error in AWS's binary frames can only be told by breaking the connection.
        tail, is_framed = b"\n\n", streams.media_type(self.head.content_type) == eventstream.MEDIA_TYPE
        try:
            while isinstance(chunk := self._caller.next(), bytes):
                tail = (tail + chunk[-4:])[-4:]
                yield self._prepared.without_key(chunk)
        except httpx.HTTPError as error:
            event = streams.error_event(self._api or CHAT, self.head.content_type, self._failure(error).body)
            if is_framed or not event:
                # Only a broken connection tells the client that this body is not whole.
                raise ConnectionAbortedError(f"The upstream {self._upstream} broke off its answer.") from None
            yield event if streams.ends_an_event(self.head.content_type, tail) else b"\n\n" + event
        finally:
            self.close()

    def close(self) -> None:
        if self._open:
            self._open = False
            _calls.release()
            self._caller.leave()

    def _failure(self, error: httpx.HTTPError) -> Answer:
        """The answer for a failed call. Only the kind of the error is told, since its text can quote a header."""
        if isinstance(error, httpx.TimeoutException):
            message = f"The upstream {self._upstream} did not answer in time."
            return messages.refusal(self._api, 504, "upstream-timeout", message, retry=True)
        message = f"The connection to the upstream {self._upstream} failed ({type(error).__name__})."
        return messages.refusal(self._api, 502, "upstream-failed", message, retry=True)


def _api(incoming: ProxyRequest) -> Api | None:
    """Guess the API from the caller's part of the path, since the upstream may be the thing that is wrong."""
    found = (
        providers.route(incoming.path)
        or providers.route(f"/v1{incoming.path}")
        or providers.route(f"/api{incoming.path}")
    )
    return found and found.api
