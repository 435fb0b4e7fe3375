"""Errors as RFC 9457 problem documents, each with a `code`."""

import json
from http import HTTPStatus
from typing import TypeVar

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from pydantic import BaseModel, ValidationError

from cacheapp.core.errors import BadInput, CacheappError, Unavailable

Model = TypeVar("Model", bound=BaseModel)
CONTENT_TYPE = "application/problem+json"

STATUSES = {
    "bad-host": 400,
    "bad-request": 400,
    "unauthorized": 401,
    "budget": 402,
    "forbidden": 403,
    "untrusted": 403,
    "not-found": 404,
    "miss": 404,
    "method-not-allowed": 405,
    "read-only": 405,
    "exists": 409,
    "changed": 409,
    "cancelled": 409,
    "as-seen": 409,
    "pinned": 409,
    "too-large": 413,
    **dict.fromkeys(("invalid", "bad-key", "failed", "empty", "truncated", "broken-json", "no-entries", "secret"), 422),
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


def from_error(error: CacheappError | DatabaseError) -> HttpResponse:
    error = as_ours(error)
    return problem(error.code, str(error))


def as_ours(error: CacheappError | DatabaseError) -> CacheappError:
    if isinstance(error, CacheappError):
        return error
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


def bad_input(error: ValidationError) -> BadInput:
    """Our error for a schema's first complaint."""
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), BadInput):
        return cause
    field = next((part for part in reversed(first["loc"]) if isinstance(part, str) and part != "body"), None)
    if first["type"] == "extra_forbidden":
        return BadInput(f"{field!r:.40} is not known here. The fields are at /api/v1/docs.")
    if first["type"] in ("model_type", "model_attributes_type", "dict_type") or field is None:
        return BadInput(f"{f'`{field}`' if field else 'The body'} must be a JSON object.")
    if first["type"] == "too_long":
        return BadInput(f"`{field:.40}` has more than the limit of {first['ctx']['max_length']:,}.")
    return BadInput(f"`{field:.40}`: {first['msg']}.")


def validated(schema: type[Model], value: object) -> Model:
    """Check a value against a schema, outside a route of django-ninja's."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise bad_input(error) from None
