"""What the proxy sends to an upstream, with whose key, and what it lets back out."""

import os
import re
from dataclasses import dataclass
from functools import cache as memoised
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx
from django.conf import settings

from cacheapp.client.http.answers import Headers
from cacheapp.client.http.asking import Asked
from cacheapp.core.errors import AccessDenied, BadInput, Unavailable
from cacheapp.providers import routes
from cacheapp.providers.requests import CREDENTIAL_HEADERS, VERSION_HEADERS
from cacheapp.server.models import Cache
from cacheapp.server.proxy.incoming import TOKEN_HEADER, Incoming
from cacheapp.server.services import tokens
from cacheapp.server.services.upstreams import Destination

_NEVER_SENT = re.compile(
    "host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|content-length|accept-encoding|cookie"
    "|origin|referer|forwarded|via|x-real-ip|cache-control|(proxy|x-forwarded|cacheapp)-.*"
).fullmatch
# With the server's key a caller must not choose the account, or anything else that the key of an entry lacks.
_SENT_WITH_OUR_KEY = re.compile(
    "|".join([*VERSION_HEADERS, "content-type|accept|user-agent|idempotency-key|x-goog-api-client|x-stainless-.*"])
).fullmatch
_RETURNED = re.compile(
    "content-type|content-disposition|retry-after(-ms)?|x-should-retry|(x-)?request-id|openai-processing-ms"
    "|(x|anthropic)-ratelimit-.*|x-goog-upload-.*"
).fullmatch
_USUAL_PLACES = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}


@dataclass(frozen=True, slots=True)
class Outgoing:
    request: httpx.Request
    server_key: str | None

    def send(self) -> httpx.Response:
        return _client().send(self.request, stream=True)

    def cleaned(self, body: bytes) -> bytes:
        """Some providers repeat the key in their error about it."""
        return (
            body.replace(self.server_key.encode(), b"****") if self.server_key and len(self.server_key) >= 8 else body
        )


def prepare(incoming: Incoming, body: bytes, asked: Asked, upstream: Destination, cache: Cache) -> Outgoing:
    if incoming.token().strip().encode() in body or tokens.occurs_in(incoming.path):
        raise BadInput("The request's path or body holds a cacheapp token, which never goes upstream.")
    credentials = incoming.credentials()
    has_own_key = TOKEN_HEADER in incoming.headers and not all(map(tokens.occurs_in, credentials.values()))
    if not (upstream.serves(cache) or (has_own_key and upstream.key_env)):
        advice = " Send your own key, and the token in Cacheapp-Token." if upstream.key_env else ""
        raise AccessDenied(f"The upstream {upstream.name} is not set up for the cache {cache.name}.{advice}")

    headers = {
        name: value for name, value in incoming.headers.items() if not (_NEVER_SENT(name) or tokens.occurs_in(value))
    }
    key = _server_key(incoming, asked, upstream) if upstream.key_env and not has_own_key else None
    if key:
        headers = {name: value for name, value in headers.items() if _SENT_WITH_OUR_KEY(name)}
        used = (name for name in CREDENTIAL_HEADERS if tokens.occurs_in(credentials.get(name, "")))
        place = next(used, _USUAL_PLACES.get(asked.api or "", "authorization"))
        headers[place] = f"Bearer {key}" if place == "authorization" else key
    headers["accept-encoding"] = "gzip, deflate"

    encoded = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()]
    timeout = httpx.Timeout(settings.UPSTREAM_TIMEOUT, connect=min(10, settings.UPSTREAM_TIMEOUT)).as_dict()
    url = incoming.url_under(upstream.url)
    return Outgoing(
        httpx.Request(incoming.method, url, headers=encoded, content=body, extensions={"timeout": timeout}), key
    )


def returned(headers: Headers) -> Headers:
    """No cookie and no account header."""
    return [(name, value) for name, value in headers if _RETURNED(name) and value.isascii()]


def _server_key(incoming: Incoming, asked: Asked, upstream: Destination) -> str:
    if asked.api is None or not routes.is_only_a_model_route(incoming.path):
        raise AccessDenied("With the server's key, the proxy forwards only model calls. Use your own key for this.")
    if asked.request is None:
        raise BadInput("The body must be a JSON object, with no field repeated.")
    if field := asked.request.named_state():
        raise AccessDenied(f"With the server's key, a request may not name state at the provider, as `{field}` does.")
    key = os.environ.get(upstream.key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise Unavailable(f"The reply is not cached, and the server has no key in {upstream.key_env}.", "no-key")
    return key


@memoised
def _client() -> httpx.Client:
    """It follows no redirect, and keeps no cookie from one caller for the next."""
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    return httpx.Client(cookies=no_cookies, limits=httpx.Limits(max_connections=None, max_keepalive_connections=64))
