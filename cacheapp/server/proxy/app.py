"""Answers one request to the proxy."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from wsgiref.types import StartResponse, WSGIEnvironment

import httpx
from django.conf import settings
from django.db import DatabaseError

from cacheapp.client.http import answers, asking
from cacheapp.client.http.answers import Answer, Head
from cacheapp.client.http.relay import Caller
from cacheapp.client.http.wires import BlockingWire
from cacheapp.core.errors import AccessDenied, CacheappError
from cacheapp.providers import errors, requests, routes, streams
from cacheapp.server import middleware
from cacheapp.server.api import problems
from cacheapp.server.api.exchange import read_body
from cacheapp.server.proxy import outgoing
from cacheapp.server.proxy.incoming import Incoming
from cacheapp.server.proxy.keeping import Keeper
from cacheapp.server.services import caches, lookups, tokens, upstreams
from cacheapp.server.services.ledger import ledger

# Each call holds a thread. There are more threads than this, so hits and pages always find one.
_calls = threading.BoundedSemaphore(settings.UPSTREAM_CALLS)
_RETRY_SECONDS = 2


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    incoming = Incoming.of(environ)
    try:
        result = _answer(incoming, environ)
    except (CacheappError, DatabaseError) as error:
        failure = problems.database_failure(error) if isinstance(error, DatabaseError) else error
        status = 400 if failure.code == "invalid" else problems.STATUSES.get(failure.code, 503)
        result = answers.refusal(_api(incoming), status, failure.code, str(failure))
    middleware.begin(start_response, result.head.status, [*result.head.all_headers(), ("cache-control", "no-store")])
    return [result.body] if isinstance(result, Answer) else result


def _answer(incoming: Incoming, environ: WSGIEnvironment) -> "Answer | _Stream":
    actor = tokens.authenticate(incoming.token())
    ledger.token_used(actor)
    cache, upstream = caches.recent(actor, incoming.cache), upstreams.recent(incoming.upstream)
    cache.require_writable()
    lookups.require_trusted(cache)
    where, body = requests.target(incoming.url_under(upstream.url)), read_body(environ)
    asked = asking.ask(incoming.method, where, incoming.headers, body)
    keeper, reads = Keeper(actor, cache, asked), asked.read and not asked.bypass
    if reads and (raw := keeper.hit()):
        return answers.replay(asked.key, raw)

    if asked.offline or not actor.can_write:
        if reads:
            ledger.lookup(actor, cache, asked.key, None)
        if asked.offline:
            return answers.not_cached(asked)
        raise AccessDenied(f"The reply is not cached, and the token {actor.name} has the read role: it gets hits only.")
    prepared = outgoing.prepare(incoming, body, asked, upstream, cache)
    if prepared.server_key:
        asked = replace(asked, credentials=frozenset([prepared.server_key]))
    if not _calls.acquire(blocking=False):
        message = f"{settings.UPSTREAM_CALLS} calls are in flight, which is the limit. Try again shortly."
        busy = answers.refusal(asked.api, 429, "busy", message, retry=True)
        busy.head.headers.append(("retry-after", str(_RETRY_SECONDS)))
        return busy
    caller = Caller(cache.pk, asked, Keeper(actor, cache, asked), BlockingWire(prepared.send))
    return _Stream(caller, prepared, asked.api, upstream.name).begin()


class _Stream:
    """A call to an upstream, as a WSGI body. The server closes it when the client leaves."""

    head: Head

    def __init__(self, caller: Caller, prepared: outgoing.Outgoing, api: str | None, upstream: str) -> None:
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
        self.head = head._replace(headers=outgoing.returned(head.headers))
        if 300 <= head.status < 400:
            self.close()
            message = f"The upstream {self._upstream} answered {head.status}, and the proxy follows no redirect."
            return answers.refusal(self._api, 502, "redirect", message)
        return Answer(self.head, b"".join(self)) if self._caller.has_all else self

    def __iter__(self) -> Iterator[bytes]:
        tail = b"\n\n"
        try:
            while isinstance(chunk := self._caller.next(), bytes):
                tail = (tail + chunk[-4:])[-4:]
                yield self._prepared.cleaned(chunk)
        except httpx.HTTPError as error:
            event = errors.event(self._api, self.head.content_type, self._failure(error).body)
            if not event:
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
        """Only the kind of the error is told, since its text can quote a header."""
        if isinstance(error, httpx.TimeoutException):
            message = f"The upstream {self._upstream} did not answer in time."
            return answers.refusal(self._api, 504, "upstream-timeout", message, retry=True)
        message = f"The connection to the upstream {self._upstream} failed ({type(error).__name__})."
        return answers.refusal(self._api, 502, "upstream-failed", message, retry=True)


def _api(incoming: Incoming) -> str | None:
    """From the caller's part of the path alone, since the upstream may be the thing that is wrong."""
    found = routes.route(incoming.path) or routes.route(f"/v1{incoming.path}") or routes.route(f"/api{incoming.path}")
    return found and found.api
