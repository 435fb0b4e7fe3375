"""Errors as RFC 9457 problem documents, each with a `code`."""

import json
from http import HTTPStatus

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase

from cacheapp.core.errors import CacheappError, Unavailable

CONTENT_TYPE = "application/problem+json"

STATUSES = {
    "bad-host": 400,
    "bad-request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "untrusted": 403,
    "not-found": 404,
    "miss": 404,
    "method-not-allowed": 405,
    "read-only": 405,
    "exists": 409,
    "changed": 409,
    "too-large": 413,
    **dict.fromkeys(("invalid", "bad-key", "failed", "empty", "truncated", "broken-json", "no-entries"), 422),
    "frozen": 423,
    "error": 500,
    **dict.fromkeys(("unavailable", "missing", "busy"), 503),
    "disk-full": 507,
}
_DJANGO_CODES = {400: "bad-request", 404: "not-found", 405: "method-not-allowed", 413: "too-large"}


def problem(code: str, detail: str) -> HttpResponse:
    status = STATUSES.get(code, 500)
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}
    response = HttpResponse(json.dumps(body), content_type=CONTENT_TYPE, status=status)
    if status == 401:
        response["WWW-Authenticate"] = "Bearer"
    elif code == "read-only":
        response["Allow"] = "GET, HEAD"
    return response


def from_error(error: CacheappError) -> HttpResponse:
    return problem(error.code, str(error))


def database_failure(error: DatabaseError) -> Unavailable:
    return Unavailable(f"The database failed: {error}.", "disk-full" if "full" in str(error) else "unavailable")


def ensure_problem(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Django's own answers, such as that to an unknown route, in the same form as ours."""
    if response.get("Content-Type") == CONTENT_TYPE:
        return response
    code = _DJANGO_CODES.get(response.status_code, "error")
    phrase = HTTPStatus(response.status_code).phrase
    replacement = problem(code, f"{phrase}: {request.method} {request.path[:200]}. The routes are at /api/v1/docs.")
    if "Allow" in response:
        replacement["Allow"] = response["Allow"]
    return replacement
