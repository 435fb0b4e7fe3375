"""What every request passes through: the Host check, and the headers that keep a reply's text inert."""

from collections.abc import Callable
from functools import lru_cache

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest
from django.http.request import split_domain_port, validate_host
from django.http.response import HttpResponseBase

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import BYTES_LIMIT
from cacheapp.server import problems

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "media-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

Handler = Callable[[HttpRequest], HttpResponseBase]


PROTECTIVE_HEADERS = [pair for pair in _HEADERS.items() if pair[0] != "Cache-Control"]


@lru_cache(maxsize=64)
def is_our_host(host: str) -> bool:
    """Django's own check, for the routes that it does not handle."""
    domain, _ = split_domain_port(host)
    return bool(domain) and validate_host(domain, settings.ALLOWED_HOSTS)


def guard(get_response: Handler) -> Handler:
    def handle(request: HttpRequest) -> HttpResponseBase:
        response: HttpResponseBase
        try:
            # Django checks the host only when something reads it. Unchecked, any web page could
            # point a name of its own at 127.0.0.1 and talk to this server.
            request.get_host()
        except DisallowedHost:
            detail = "The server does not answer under this host name. Set CACHEAPP_URL to its public address."
            response = problems.problem("bad-host", detail)
        else:
            response = get_response(request)
            if response.status_code >= 400 and request.path.startswith("/api/"):
                response = problems.ensure_problem(request, response)
        for name, value in _HEADERS.items():
            response.setdefault(name, value)
        return response

    return handle


def body_too_large() -> BadInput:
    return BadInput(f"The body is larger than {BYTES_LIMIT}.", "too-large")
