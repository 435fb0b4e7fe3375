"""What every page shares: sign-in, roles, CSRF, messages, and errors shown as pages."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from urllib.parse import unquote, urlencode, urlsplit

from django.conf import settings
from django.contrib import messages
from django.contrib.messages.middleware import MessageMiddleware
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, QueryDict
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import Resolver404, resolve, reverse
from django.utils.decorators import decorator_from_middleware
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.csrf import csrf_protect
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from cacheapp.core.errors import BadInput, CacheappError, Pinned
from cacheapp.core.limits import MIB
from cacheapp.core.wording import size
from cacheapp.server import problems
from cacheapp.server.auth import tokens
from cacheapp.server.auth.access import READ, Actor
from cacheapp.server.background import jobs
from cacheapp.server.caches import registry
from cacheapp.server.caches.summary import summarise
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages import errors
from cacheapp.server.stats.ledger import ledger

T = TypeVar("T")
# A job on this few entries is slow only on a busy machine, so the page waits longer for it.
SMALL_ENTRIES, _SMALL_SECONDS = 100, 15.0
SIGN_IN_SECONDS = 14 * 24 * 60 * 60
GET, POST, FORM = ("GET", "HEAD"), ("POST",), ("GET", "HEAD", "POST")

View = Callable[..., HttpResponseBase]

_with_messages = decorator_from_middleware(MessageMiddleware)


class PageRequest(HttpRequest):
    actor: Actor
    sign_in: str
    """Tells one sign-in from the next, for what a tab remembers."""
    htmx: HtmxDetails
    form_error: CacheappError


def page(
    need: str | None = READ, methods: tuple[str, ...] = GET, *, max_bytes: int = 2 * MIB
) -> Callable[[View], View]:
    """Guard a view. `need` is a role, or None for a page that is open. A `name` in the URL becomes `cache`."""

    def decorate(view: View) -> View:
        protected = _with_messages(csrf_protect(_asking_about_pins(view)))

        @wraps(view)
        def guarded(request: PageRequest, **arguments: Any) -> HttpResponseBase:
            request.htmx = HtmxDetails(request)
            if request.method not in methods:
                return HttpResponseNotAllowed(methods)
            try:
                # All this comes before the CSRF check, which reads the body and saves any upload.
                if need is not None:
                    actor = signed_in(request)
                    if actor is None:
                        return _to_sign_in(request)
                    request.actor, request.sign_in = actor, sign_in_cookie(request).partition(".")[2]
                    ledger.flush()
                    if "name" in arguments:
                        arguments["cache"] = registry.get(actor, arguments.pop("name"))
                    actor.require(need)
                declared = request.META.get("CONTENT_LENGTH") or ""
                if declared.isdigit() and int(declared) > max_bytes:
                    raise BadInput(f"What was sent is larger than the limit of {size(max_bytes)}.", "too-large")
                return protected(request, **arguments)
            except CacheappError as error:
                return _form_again(request, error) or errors.refused(request, error, arguments.get("cache"))
            except DatabaseError as error:
                return errors.refused(request, problems.as_ours(error))

        return guarded

    return decorate


def _asking_about_pins(view: View) -> View:
    """Where a form would remove replies of a pinned run, an admin is asked, and may send it again as confirmed."""

    @wraps(view)
    def asking(request: PageRequest, **arguments: Any) -> HttpResponseBase:
        try:
            return view(request, **arguments)
        except Pinned as error:
            if not (error.warning and request.actor.is_admin):
                raise
            sent = [(name, value) for name, values in request.POST.lists() for value in values]
            page = cache_page(request, "confirm/pinned.html", arguments["cache"], 409, pinned=error.warning, sent=sent)
            return errors.as_whole_page(page)

    return asking


def signed_in(request: HttpRequest) -> Actor | None:
    """Who is signed in. The cookie names a token that every request checks, so revoking it ends the sign-in."""
    cookie = sign_in_cookie(request)
    actor = tokens.by_digest(cookie.partition(".")[0]) if cookie and not tokens.has_ended(cookie) else None
    if actor:
        ledger.token_used(actor)
    return actor


def sign_in_cookie(request: HttpRequest) -> str:
    """The cookie's value and the time of its signing, or nothing if its signature does not hold."""
    name = settings.SESSION_COOKIE_NAME
    value = request.get_signed_cookie(name, default=None, max_age=SIGN_IN_SECONDS)
    return f"{value}.{request.COOKIES[name].rsplit(':', 2)[1]}" if value else ""


def cache_page(
    request: PageRequest, template: str, cache: RegisteredCache, status: int = 200, **context: Any
) -> HttpResponse:
    return render(request, template, {"cache": cache, "summary": summarise(cache), **context}, status=status)


def tell(request: HttpRequest, text: str, *, undo: tuple[RegisteredCache, str] | None = None) -> None:
    """Leave a message for the next page. `undo` is a cache and the trash batch that would put things back."""
    messages.info(request, text, extra_tags=f"{undo[0].name} {undo[1]}" if undo else "")


def go_back(request: HttpRequest, default: str, *arguments: str) -> HttpResponse:
    """Redirect to the request's `next`, if that is one of our pages."""
    return redirect(next_page(request, reverse(default, args=arguments)))


def next_page(request: HttpRequest, default: str) -> str:
    wanted = request.POST.get("next") or request.GET.get("next") or ""
    return wanted if wanted.startswith("/") and url_has_allowed_host_and_scheme(wanted, None) else default


def address(request: HttpRequest) -> str:
    return settings.PUBLIC_URL or f"{request.scheme}://{request.get_host()}"


def _form_again(request: PageRequest, error: CacheappError) -> HttpResponseBase | None:
    """Show the page that a refused form came from, with the message. `request.POST` still has what was sent."""
    came_from, status = urlsplit(request.headers.get("Referer", "")), errors.status_of(error)
    is_about_input = status in (409, 422, 423) or (status == 404 and request.method == "POST")
    if not is_about_input or came_from.netloc != request.get_host() or hasattr(request, "form_error"):
        return None
    again = copy.copy(request)
    again.method, again.path, again.GET, again.form_error = "GET", came_from.path, QueryDict(came_from.query), error
    # Without its confirmation, the page asks again and does not act again.
    (sent := request.POST.copy()).pop("selection", None)
    again.POST = sent  # type: ignore[assignment]
    again.META = {name: value for name, value in request.META.items() if not name.startswith("HTTP_HX_")}
    again.META["QUERY_STRING"] = came_from.query
    again.__dict__.pop("headers", None)
    try:
        again.resolver_match = match = resolve(unquote(came_from.path))
    except Resolver404:
        return None
    response: HttpResponseBase = match.func(again, **match.kwargs)
    if response.status_code != 200 or "text/html" not in response["Content-Type"]:
        return None
    response.status_code = status
    return errors.as_whole_page(response)


def _to_sign_in(request: PageRequest) -> HttpResponse:
    wanted = request.htmx.current_url_abs_path or (request.get_full_path() if request.method == "GET" else "/")
    url = reverse("signin") + ("" if wanted == "/" else f"?{urlencode({'next': wanted})}")
    return HttpResponseClientRedirect(url) if request.htmx else redirect(url)


def in_background(cache: RegisteredCache, change: Callable[[], T], *, small_input: bool = True) -> T | None:
    """Start a change, and return its result if that comes soon. Otherwise the cache's page shows its progress."""
    is_small = small_input and indexer.is_small(cache, SMALL_ENTRIES)
    return jobs.in_background(cache, change, _SMALL_SECONDS if is_small else jobs.QUICK_SECONDS)
