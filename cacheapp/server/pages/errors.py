"""Errors, shown as pages."""

from http import HTTPStatus
from typing import TypeVar

from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import render

from cacheapp.core.errors import CacheappError
from cacheapp.server.models import RegisteredCache
from cacheapp.server.problems import STATUSES

Response = TypeVar("Response", bound=HttpResponseBase)
_TITLES = {409: "That has changed", 422: "That cannot be done", 423: "The cache is frozen"}


def refused(request: HttpRequest, error: CacheappError, cache: RegisteredCache | None = None) -> HttpResponse:
    return _page(request, status_of(error), str(error), cache)


def status_of(error: CacheappError) -> int:
    return STATUSES.get(error.code, 500)


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    advice = "Reload the page and try again. Behind a proxy, set CACHEAPP_URL to the public address."
    return _page(request, 403, f"The form did not come from this site, or has expired. {advice}")


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    return _page(request, 400, "The request is malformed or too large.")


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return _page(request, 404, "There is no page at this address.")


def server_error(request: HttpRequest) -> HttpResponse:
    return _page(request, 500, "cacheapp failed. The server's terminal has the details.")


def as_whole_page(response: Response) -> Response:
    """Tell htmx that this replaces the page, whatever part of it was asked for, and leaves the address alone."""
    response["HX-Retarget"], response["HX-Reswap"], response["HX-Reselect"] = "#page", "outerHTML show:top", "#page"
    response["HX-Push-Url"] = "false"
    return response


def _page(request: HttpRequest, status: int, message: str, cache: RegisteredCache | None = None) -> HttpResponse:
    context = {"title": _TITLES.get(status) or HTTPStatus(status).phrase, "message": message, "cache": cache}
    response = as_whole_page(render(request, "error.html", context, status=status))
    del response["HX-Push-Url"]
    return response
