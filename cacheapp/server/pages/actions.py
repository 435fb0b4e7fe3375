"""The buttons that change a cache's state."""

from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.server.auth.access import ADMIN, OWNER
from cacheapp.server.background import jobs
from cacheapp.server.caches import registering, registry
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, go_back, in_background, page, tell


@page(ADMIN, POST)
def freeze(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    if in_background(cache, lambda: RegisteredHandle(request.actor, cache).freeze()):
        tell(request, f"Froze {cache.name}. It answers look-ups, and refuses every change.")
    return redirect("cache", cache.name)


@page(ADMIN, POST)
def unfreeze(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    RegisteredHandle(request.actor, cache).unfreeze()
    tell(request, f"Unfroze {cache.name}.")
    return go_back(request, "cache", cache.name)


@page(ADMIN, POST)
def trust(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    RegisteredHandle(request.actor, cache).trust(request.POST.get("digest"))
    tell(request, f"Trusted {cache.name}. It now answers look-ups.")
    return go_back(request, "audit", cache.name)


@page(ADMIN, POST)
def distrust(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    RegisteredHandle(request.actor, cache).distrust()
    tell(request, f"{cache.name} no longer answers look-ups.")
    return redirect("manage", cache.name)


@page(ADMIN, POST)
def keep_prompts(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    registry.set_keep_prompts(request.actor, cache, "keep" in request.POST)
    kept = "New entries keep their prompts. For the older ones, push or import them again."
    tell(request, kept if cache.keep_prompts else "New entries keep no prompts.")
    return redirect("manage", cache.name)


@page(OWNER, FORM)
def unregister(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    if request.method != "POST":
        return cache_page(request, "confirm/unregister.html", cache)
    tell(request, registering.remove(request.actor, cache))
    return redirect("overview")


@page(ADMIN, POST)
def stop_job(request: PageRequest, cache: RegisteredCache, job: int) -> HttpResponse:
    """Cancel a running job, or dismiss one that has ended. That lets the watcher index or audit again."""
    (jobs.cancel if "cancel" in request.POST else jobs.dismiss)(cache, job)
    return go_back(request, "cache", cache.name)
