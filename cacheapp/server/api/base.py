"""What the routes share: the token and its role, and a JSON body."""

from collections.abc import Collection
from typing import Any, cast

from django.http import HttpRequest
from ninja.security import HttpBearer

from cacheapp.core import jsontext
from cacheapp.core.errors import AccessDenied, BadInput
from cacheapp.server.auth import tokens
from cacheapp.server.auth.access import READ, Actor
from cacheapp.server.caches import registry
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.base import Capability

NO_ENTRY = "The cache holds no usable entry under this key."


class ApiRequest(HttpRequest):
    auth: Actor
    cache: RegisteredCache


class BearerToken(HttpBearer):
    """Checks the token, its role, and what the cache in the path can do, all before the body is read."""

    def __init__(self, role: str = READ, need: Capability = "list") -> None:
        super().__init__()
        self._role, self._need = role, need

    def __call__(self, request: HttpRequest) -> Actor:
        actor = bearer(request.META.get("HTTP_AUTHORIZATION", ""))
        if request.resolver_match and (name := request.resolver_match.kwargs.get("name")):
            cache = cast(ApiRequest, request).cache = registry.get(actor, name, self._role)
            cache.store.require(self._need)
        actor.require(self._role)
        return actor

    def authenticate(self, request: HttpRequest, token: str) -> Actor:
        return tokens.authenticate(token)


def bearer(authorization: str) -> Actor:
    """Authenticate a request by the value of its `Authorization` header."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer":
        raise AccessDenied("Send a token as `Authorization: Bearer TOKEN`.", "unauthorized")
    actor = tokens.authenticate(token)
    ledger.token_used(actor)
    return actor


def parse_body(body: bytes) -> Any:
    """Parse JSON, whatever the Content-Type says: `curl -d` calls everything a form."""
    try:
        return jsontext.parse(body)
    except BadInput as error:
        raise BadInput(f"The body is {error}.", error.code) from None


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    """Refuse a query parameter that is not known. A misspelt one must not widen what is removed."""
    if unknown := [name for name in given if name not in known]:
        advice = f"Use: {', '.join(known)}." if known else "This route takes its options in the JSON body."
        raise BadInput(f"{unknown[0]!r:.40} is not known here. {advice}")
