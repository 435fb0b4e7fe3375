"""A request to the proxy, what is sent on to the upstream and with whose key, and what is let back out."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import httpx

from cacheapp import providers
from cacheapp.core.errors import AccessDenied, BadInput, NotFound, Unavailable
from cacheapp.core.secrets import KEY_HEADERS, KEY_PARAMETERS
from cacheapp.gateway.forward.connection import Origin
from cacheapp.gateway.messages import CacheRequest
from cacheapp.gateway.upstream import Headers, Outgoing
from cacheapp.providers import hosts
from cacheapp.providers.reply_headers import KEPT
from cacheapp.providers.requests import VERSION_HEADERS
from cacheapp.server.auth import tokens
from cacheapp.server.http_call import HttpCall
from cacheapp.server.models import RegisteredCache
from cacheapp.server.proxy.upstreams import KnownUpstream

PREFIX = "/proxy/"
TOKEN_HEADER = "cacheapp-token"

_QUERY_MARKS = "%&=+/:@,;$!*'()?[]"

# The path has been decoded once. Whatever an upstream might decode or resolve further is refused.
_UNSAFE_PATH = re.compile(r"[\x00-\x1f\x7f\\%?#]|//|/\.\.|/\.(/|\Z)").search
_IN_ARN = re.compile(r"(?<=/model/)arn:.*(?=/[\w-]+$)")


@dataclass(frozen=True, slots=True)
class ProxyRequest:
    """`path` is what follows the upstream's name. `headers` have lower-case names."""

    method: str
    cache: str
    upstream: str
    path: str
    query: str
    headers: dict[str, str]

    @classmethod
    def of(cls, call: HttpCall) -> "ProxyRequest":
        whole = unquote(call.scope["raw_path"].decode("latin-1"), "latin-1")
        cache, _, rest = whole.removeprefix(PREFIX).partition("/")
        upstream, slash, path = rest.partition("/")
        cache = cache.encode("latin-1").decode(errors="replace")
        return cls(call.method, cache, upstream, slash + path, call.query, call.headers)

    def url_under(self, base: str) -> str:
        """`base` has no query, and what is added starts with a slash, so the host is always that of `base`."""
        if not self.upstream:
            raise NotFound("The proxy's base URL is /proxy/CACHE/UPSTREAM.")
        if _UNSAFE_PATH(self.path):
            raise BadInput("The path has a dot segment, a doubled slash or a character that no model route has.")
        query = "&".join(pair for pair in self.query.split("&") if pair and not tokens.occurs_in(pair))
        # Bedrock needs the slash inside an ARN escaped.
        path = _IN_ARN.sub(lambda arn: arn[0].replace("/", "%2F"), quote(self.path, safe="/:@,=+", encoding="latin-1"))
        url = base + path
        return f"{url}?{quote(query, safe=_QUERY_MARKS, encoding='latin-1')}" if query else url

    def credentials(self) -> dict[str, str]:
        """The credentials, by where each was sent: a header's name, or a query parameter's after a question mark."""
        found = {name: self.headers[name] for name in KEY_HEADERS if self.headers.get(name)}
        if "authorization" in found:
            found["authorization"] = found["authorization"].rpartition(" ")[2]
        if self.query:
            found |= {f"?{name}": value for name, value in parse_qsl(self.query) if name in KEY_PARAMETERS}
        return found

    def token(self) -> str:
        sent = self.headers.get(TOKEN_HEADER) or next(filter(tokens.occurs_in, self.credentials().values()), None)
        if sent is None:
            raise AccessDenied("Give a cacheapp token as the API key, or in the Cacheapp-Token header.", "unauthorized")
        return sent


_NEVER_SENT = re.compile(
    "host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|content-length|accept-encoding|cookie"
    "|origin|referer|forwarded|via|x-real-ip|cache-control|(proxy|x-forwarded|cacheapp)-.*"
).fullmatch
# With the server's key a caller must not choose the account, or anything else that the key of an entry lacks.
_SENT_WITH_OUR_KEY = re.compile(
    "|".join(
        [
            *VERSION_HEADERS,
            "content-type|content-encoding|accept|user-agent|idempotency-key|x-goog-api-client|x-stainless-.*",
        ]
    )
).fullmatch
_RETURNED = re.compile(
    "content-type|content-disposition|retry-after(-ms)?|x-should-retry|(x|anthropic)-ratelimit-.*|x-goog-upload-.*"
).fullmatch


@dataclass(frozen=True, slots=True)
class UpstreamRequest:
    origin: Origin
    outgoing: Outgoing
    server_key: str | None

    def without_key(self, body: bytes) -> bytes:
        """Blank the server's key, which some providers repeat in their error about it."""
        return (
            body.replace(self.server_key.encode(), b"****") if self.server_key and len(self.server_key) >= 8 else body
        )


def prepare(
    incoming: ProxyRequest, body: bytes, request: CacheRequest, upstream: KnownUpstream, cache: RegisteredCache
) -> UpstreamRequest:
    if incoming.token().strip().encode() in body or tokens.occurs_in(incoming.path):
        raise BadInput("The request's path or body holds a cacheapp token, which never goes upstream.")
    credentials = incoming.credentials()
    has_own_key = TOKEN_HEADER in incoming.headers and not all(map(tokens.occurs_in, credentials.values()))
    if not (upstream.serves(cache) or (has_own_key and upstream.key_env)):
        advice = " Send your own key, and the token in Cacheapp-Token." if upstream.key_env else ""
        raise AccessDenied(f"The upstream {upstream.name} is not set up for the cache {cache.name}.{advice}")

    headers = {
        name: value
        for name, value in incoming.headers.items()
        if not (_NEVER_SENT(name.replace("_", "-")) or tokens.occurs_in(value))
    }
    key = _server_key(incoming, request, upstream) if upstream.key_env and not has_own_key else None
    if key:
        own = request.api.reply_headers if request.api else ()
        dropped = [name for name in headers if not (_SENT_WITH_OUR_KEY(name) or name in own)]
        _refuse_keyed(request, dropped)
        headers = {name: value for name, value in headers.items() if name not in dropped}
        used = (name for name in KEY_HEADERS if tokens.occurs_in(credentials.get(name, "")))
        place = next(used, request.api.key_header if request.api else "authorization")
        headers |= hosts.key_header(place, key)
    headers["accept-encoding"] = "gzip, deflate"

    url = httpx.URL(incoming.url_under(upstream.url))
    headers["host"] = url.netloc.decode()
    if body or incoming.method in ("POST", "PUT", "PATCH"):
        headers["content-length"] = str(len(body))
    pairs = [(name, value.encode("latin-1", "replace").decode("latin-1")) for name, value in headers.items()]
    origin = Origin(url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80))
    return UpstreamRequest(origin, Outgoing(incoming.method, url.raw_path.decode(), pairs, body), key)


def returned_headers(headers: Headers) -> Headers:
    """The headers that the caller may see: no cookie and no account."""
    return [(name, value) for name, value in headers if (_RETURNED(name) or name in KEPT) and value.isascii()]


def _refuse_keyed(request: CacheRequest, dropped: list[str]) -> None:
    """Without a header that the key covers, another model's reply would be stored under that key."""
    for name in dropped:
        if request.call and name.replace("_", "-") in request.call.headers:
            raise AccessDenied(
                f"The header {name:.80} chooses the model, and the proxy does not send it with the server's key. "
                "Leave it out, or use your own key."
            )


def _server_key(incoming: ProxyRequest, request: CacheRequest, upstream: KnownUpstream) -> str:
    # An upstream's own URL may end in the first segments of a route.
    whole = urlsplit(incoming.url_under(upstream.url)).path
    if request.api is None or not any(map(providers.is_only_a_model_route, (incoming.path, whole))):
        raise AccessDenied("With the server's key, the proxy forwards only model calls. Use your own key for this.")
    if request.call is None:
        raise BadInput("The body must be a JSON object, with no field repeated.")
    if field := request.call.named_state():
        raise AccessDenied(f"With the server's key, a request may not name state at the provider, as `{field}` does.")
    if not (key := hosts.key_in(upstream.key_env)):
        raise Unavailable(f"The reply is not cached, and the server has no key in {upstream.key_env}.", "no-key")
    return key
