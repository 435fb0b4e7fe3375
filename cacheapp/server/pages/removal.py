"""Removing entries and bringing them back. What removes many asks first, and says how many will go."""

from django.http import HttpResponse
from django.urls import reverse

from cacheapp.core.errors import BadInput
from cacheapp.core.wording import counted
from cacheapp.server.models import Cache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, go_back, next_page, page, tell
from cacheapp.server.pages.cache import manage_page
from cacheapp.server.services import changes, jobs, presence, prune
from cacheapp.server.services.access import ADMIN, WRITE
from cacheapp.server.services.filters import Filter
from cacheapp.server.services.index import syncing
from cacheapp.server.services.summary import summarise


@page(WRITE, FORM)
def remove(request: PageRequest, cache: Cache) -> HttpResponse:
    """Posted keys go at once, since Undo brings them back. A filter in the URL asks first."""
    chosen, purge = Filter.from_params(request.GET), "purge" in request.POST
    if chosen or request.method != "POST":
        request.actor.require(ADMIN)
        if not chosen:
            raise BadInput("Choose a filter first, or clear the whole cache from its Manage page.")
        cache.store.refuse_if_frozen()
        keys = changes.matching(cache, chosen)
        if not _confirmed(request, keys):
            back = next_page(request, reverse("entries", args=[cache.name]))
            return _ask(request, "matching", cache, keys, filter=chosen.params(), back=back)
        removal = changes.remove(request.actor, cache, keys, purge=purge)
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
        return cache_page(
            request,
            "confirm/clear.html",
            cache,
            count=cache.store.count() if syncing.is_small(cache) else summarise(cache).entries,
        )
    purge = "purge" in request.POST
    if removal := jobs.in_background(cache, lambda: changes.clear(request.actor, cache, purge=purge)):
        _tell_removed(request, cache, removal)
    return go_back(request, "cache", cache.name)


@page(ADMIN, FORM)
def prune_entries(request: PageRequest, cache: Cache) -> HttpResponse:
    try:
        rule = prune.Rule.parse(request.GET)
    except BadInput as error:
        return manage_page(request, cache, 422, prune_error=error)
    planned = prune.prune(request.actor, cache, rule, dry_run=True)
    if not _confirmed(request, planned.keys):
        return _ask(request, "prune", cache, planned.keys, bytes=planned.bytes, caveat=rule.caveat)
    removal = changes.remove(request.actor, cache, planned.keys, purge="purge" in request.POST, reason="pruned")
    _tell_removed(request, cache, removal)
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


def _confirmed(request: PageRequest, keys: list[str]) -> bool:
    """A yes covers the entries that were counted in the question, and no others."""
    return request.method == "POST" and request.POST.get("seal") == changes.seal(keys)


def _ask(request: PageRequest, question: str, cache: Cache, keys: list[str], **context: object) -> HttpResponse:
    context |= {"count": len(keys), "seal": changes.seal(keys), "asked_again": request.method == "POST"}
    return cache_page(request, f"confirm/{question}.html", cache, 200, **context)


def _tell_removed(request: PageRequest, cache: Cache, removal: changes.Removal) -> None:
    can_undo = request.actor.is_admin and cache.trusted
    undo = (cache, removal.batch) if removal.batch and can_undo else None
    tell(request, " ".join([removal.describe(), *removal.notes]), undo=undo)
