"""Removing entries and bringing them back. What removes many asks first, and says how many will go."""

from django.http import HttpResponse
from django.urls import reverse

from cacheapp.core.errors import BadInput
from cacheapp.core.wording import counted
from cacheapp.server.models import Cache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, go_back, next_page, page, tell
from cacheapp.server.services import changes, presence, prune
from cacheapp.server.services.access import ADMIN, WRITE
from cacheapp.server.services.filters import Filter


@page(WRITE, FORM)
def remove(request: PageRequest, cache: Cache) -> HttpResponse:
    """Posted keys go at once, since Undo brings them back. A filter in the URL asks first."""
    chosen, purge = Filter.from_params(request.GET), "purge" in request.POST
    if request.method != "POST":
        request.actor.require(ADMIN)
        if not chosen:
            raise BadInput("Choose a filter first, or clear the whole cache from its Manage page.")
        cache.store.refuse_if_frozen()
        count = len(changes.matching(cache, chosen))
        back = next_page(request, reverse("entries", args=[cache.name]))
        return cache_page(request, "confirm/matching.html", cache, count=count, filter=chosen.params(), back=back)
    if chosen:
        removal = changes.remove_matching(request.actor, cache, chosen, purge=purge)
    elif keys := list(dict.fromkeys(request.POST.getlist("key"))):
        removal = changes.remove(request.actor, cache, keys, purge=purge)
    else:
        tell(request, "No entry was ticked, so none was removed.")
        return go_back(request, "entries", cache.name)
    _tell_removed(request, cache, removal)
    return go_back(request, "entries", cache.name)


@page(ADMIN, FORM)
def clear(request: PageRequest, cache: Cache) -> HttpResponse:
    if request.method != "POST":
        presence.require(cache)
        cache.store.refuse_if_frozen()
        return cache_page(request, "confirm/clear.html", cache, count=cache.store.count())
    purge = "purge" in request.POST
    _tell_removed(request, cache, changes.clear(request.actor, cache, purge=purge))
    return go_back(request, "cache", cache.name)


@page(ADMIN, FORM)
def prune_entries(request: PageRequest, cache: Cache) -> HttpResponse:
    rule, purge = prune.Rule.parse(request.GET), "purge" in request.POST
    pruned = prune.prune(request.actor, cache, rule, dry_run=request.method != "POST", purge=purge)
    if pruned.removal is None:
        return cache_page(request, "confirm/prune.html", cache, count=len(pruned.keys), bytes=pruned.bytes)
    _tell_removed(request, cache, pruned.removal)
    return go_back(request, "manage", cache.name)


@page(ADMIN, POST)
def restore(request: PageRequest, cache: Cache) -> HttpResponse:
    restored = changes.restore(request.actor, cache, request.POST.get("batch") or None)
    tell(request, changes.describe_restored(restored))
    return go_back(request, "cache", cache.name)


@page(ADMIN, FORM)
def empty_trash(request: PageRequest, cache: Cache) -> HttpResponse:
    if request.method != "POST":
        return cache_page(request, "confirm/trash.html", cache, count=cache.store.trash.count())
    tell(request, f"Deleted {counted(changes.empty_trash(request.actor, cache))} for good.")
    return go_back(request, "manage", cache.name)


def _tell_removed(request: PageRequest, cache: Cache, removal: changes.Removal) -> None:
    can_undo = request.actor.is_admin and cache.trusted
    undo = (cache, removal.batch) if removal.batch and can_undo else None
    tell(request, " ".join([removal.describe(), *removal.notes]), undo=undo)
