"""A request to the proxy: its path, headers, body and token."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote
from wsgiref.types import WSGIEnvironment

from cacheapp.core.errors import AccessDenied, BadInput, NotFound
from cacheapp.providers.requests import CREDENTIAL_HEADERS, CREDENTIAL_PARAMETERS
from cacheapp.server.services import tokens

PREFIX = "/proxy/"
TOKEN_HEADER = "cacheapp-token"

_QUERY_MARKS = "%&=+/:@,;$!*'()?[]"

# WSGI has decoded the path once. Whatever an upstream might decode or resolve further is refused.
_UNSAFE_PATH = re.compile(r"[\x00-\x1f\x7f\\%?#]|//|/\.\.|/\.(/|\Z)").search
# WSGI servers mix the process's environment in with the headers, and HTTP_PROXY may hold a password.
_NOT_HEADERS = frozenset(name for name in os.environ if name.startswith("HTTP_"))


@dataclass(frozen=True, slots=True)
class Incoming:
    """`path` is what follows the upstream's name. `headers` have lower-case names."""

    method: str
    cache: str
    upstream: str
    path: str
    query: str
    headers: dict[str, str]

    @classmethod
    def of(cls, environ: WSGIEnvironment) -> "Incoming":
        cache, _, rest = environ["PATH_INFO"].removeprefix(PREFIX).partition("/")
        upstream, slash, path = rest.partition("/")
        headers = {
            name[5:].lower().replace("_", "-"): value
            for name, value in environ.items()
            if name[:5] == "HTTP_" and name not in _NOT_HEADERS
        }
        if content_type := environ.get("CONTENT_TYPE"):
            headers["content-type"] = content_type
        return cls(environ["REQUEST_METHOD"], cache, upstream, slash + path, environ.get("QUERY_STRING", ""), headers)

    def url_under(self, base: str) -> str:
        """`base` has no query, and what is added starts with a slash, so the host is always that of `base`."""
        if not self.upstream:
            raise NotFound("The proxy's base URL is /proxy/CACHE/UPSTREAM.")
        if _UNSAFE_PATH(self.path):
            raise BadInput("The path has a dot segment, a doubled slash or a character that no model route has.")
        query = "&".join(pair for pair in self.query.split("&") if pair and not tokens.occurs_in(pair))
        url = base + quote(self.path, safe="/:@,=+", encoding="latin-1")
        return f"{url}?{quote(query, safe=_QUERY_MARKS, encoding='latin-1')}" if query else url

    def credentials(self) -> dict[str, str]:
        """By where each was sent: a header's name, or a query parameter's after a question mark."""
        found = {name: self.headers[name] for name in CREDENTIAL_HEADERS if self.headers.get(name)}
        if "authorization" in found:
            found["authorization"] = found["authorization"].rpartition(" ")[2]
        if self.query:
            found |= {f"?{name}": value for name, value in parse_qsl(self.query) if name in CREDENTIAL_PARAMETERS}
        return found

    def token(self) -> str:
        sent = self.headers.get(TOKEN_HEADER) or next(filter(tokens.occurs_in, self.credentials().values()), None)
        if sent is None:
            raise AccessDenied("Give a cacheapp token as the API key, or in the Cacheapp-Token header.", "unauthorized")
        return sent
