"""The buttons that change a cache's state."""

from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.server.models import Cache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, go_back, page, tell
from cacheapp.server.services import caches, changes, jobs
from cacheapp.server.services.access import ADMIN, OWNER


@page(ADMIN, POST)
def freeze(request: PageRequest, cache: Cache) -> HttpResponse:
    if jobs.in_background(cache, lambda: changes.freeze(request.actor, cache)):
        tell(request, f"Froze {cache.name}. It answers look-ups, and refuses every change.")
    return redirect("cache", cache.name)


@page(ADMIN, POST)
def unfreeze(request: PageRequest, cache: Cache) -> HttpResponse:
    changes.unfreeze(request.actor, cache)
    tell(request, f"Unfroze {cache.name}.")
    return go_back(request, "cache", cache.name)


@page(ADMIN, POST)
def trust(request: PageRequest, cache: Cache) -> HttpResponse:
    changes.trust(request.actor, cache, request.POST.get("digest"))
    tell(request, f"Trusted {cache.name}. It now answers look-ups.")
    return go_back(request, "audit", cache.name)


@page(ADMIN, POST)
def distrust(request: PageRequest, cache: Cache) -> HttpResponse:
    changes.distrust(request.actor, cache)
    tell(request, f"{cache.name} no longer answers look-ups.")
    return redirect("manage", cache.name)


@page(ADMIN, POST)
def keep_prompts(request: PageRequest, cache: Cache) -> HttpResponse:
    caches.set_keep_prompts(request.actor, cache, "keep" in request.POST)
    tell(request, "New entries keep their prompts." if cache.keep_prompts else "New entries keep no prompts.")
    return redirect("manage", cache.name)


@page(OWNER, FORM)
def unregister(request: PageRequest, cache: Cache) -> HttpResponse:
    if request.method != "POST":
        return cache_page(request, "confirm/unregister.html", cache)
    caches.remove(request.actor, cache)
    tell(request, f"Unregistered {cache.name}. Its files are still in {cache.path}.")
    return redirect("overview")
