"""Setting a standing limit, after a preview, and pinning runs."""

from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.core.errors import BadInput
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, go_back, page, tell
from cacheapp.server.pages.cache import manage_page
from cacheapp.server.pages.removal import rule_in


@page(ADMIN, FORM)
def limit(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    if "lift" in request.POST:
        RegisteredHandle(request.actor, cache).set_limit(None)
        tell(request, "Lifted the limit.")
        return redirect("manage", cache.name)
    try:
        rule = rule_in(request)
    except BadInput as error:
        return manage_page(request, cache, 422, prune_error=error, limit=request.GET)
    if request.method != "POST":
        preview = RegisteredHandle(request.actor, cache).preview_limit(rule)
        return cache_page(request, "confirm/limit.html", cache, rule=rule, preview=preview)
    RegisteredHandle(request.actor, cache).set_limit(rule)
    tell(request, f"Set the limit: {rule.describe()}. Each sweep is in the Log.")
    return redirect("manage", cache.name)


@page(ADMIN, POST)
def pin(request: PageRequest, cache: RegisteredCache, run: str) -> HttpResponse:
    is_unpinning = "unpin" in request.POST
    handle = RegisteredHandle(request.actor, cache)
    (handle.unpin if is_unpinning else handle.pin)(run)
    tell(
        request,
        "Unpinned the run."
        if is_unpinning
        else "Pinned the run. No refresh, prune, sweep or mirror takes its replies.",
    )
    return go_back(request, "manage", cache.name)
