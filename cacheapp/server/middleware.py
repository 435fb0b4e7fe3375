"""What every request passes through: the Host check, and the headers that keep a reply's text inert."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest
from django.http.request import split_domain_port, validate_host
from django.http.response import HttpResponseBase

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES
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


Plain = tuple[int, list[tuple[str, str]], bytes]
"""An answer that is made outside Django: its status, its own headers and its body."""
PROTECTIVE_HEADERS = [pair for pair in _HEADERS.items() if pair[0] != "Cache-Control"]
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}


@lru_cache(maxsize=64)
def is_our_host(host: str) -> bool:
    """Django's own check, for the routes that it does not handle."""
    domain, _ = split_domain_port(host)
    return bool(domain) and validate_host(domain, settings.ALLOWED_HOSTS)


def begin(start_response: StartResponse, status: int, headers: list[tuple[str, str]]) -> None:
    """Start an answer outside Django, with the same protective headers. `headers` say how it may be cached."""
    start_response(_STATUS_LINES.get(status) or f"{status} Unknown", headers + PROTECTIVE_HEADERS)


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


def read_body(environ: Mapping[str, Any]) -> bytes:
    """Read a request's body outside Django, within the limit on size."""
    declared = environ.get("CONTENT_LENGTH") or ""
    size = int(declared[:18]) if declared.isdecimal() else 0
    if size <= MAX_BYTES:
        chunked = not declared and environ.get("wsgi.input_terminated")
        body: bytes = environ["wsgi.input"].read(MAX_BYTES + 1 if chunked else size) if size or chunked else b""
        if len(body) <= MAX_BYTES:
            return body
    raise body_too_large()


def body_too_large() -> BadInput:
    return BadInput(f"The body is larger than {BYTES_LIMIT}.", "too-large")
