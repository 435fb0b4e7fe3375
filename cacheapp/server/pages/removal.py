"""Removing entries and bringing them back. What removes many asks first, and says how many will go."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from cacheapp.core.errors import BadInput
from cacheapp.core.keys import listed_key
from cacheapp.core.keyset import KeySet
from cacheapp.core.wording import counted
from cacheapp.server.auth.access import ADMIN, WRITE
from cacheapp.server.caches import confirmations
from cacheapp.server.caches.confirmations import selection_digest
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import (
    FORM,
    POST,
    SMALL_ENTRIES,
    PageRequest,
    cache_page,
    go_back,
    in_background,
    next_page,
    page,
    tell,
)
from cacheapp.server.pages.cache import manage_page
from cacheapp.server.pages.entry_list import filter_of
from cacheapp.stores.removal import Removal
from cacheapp.stores.retention import PruneRule, require_unit


@page(WRITE, FORM)
def remove(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Posted keys go at once, since Undo brings them back. A filter in the URL asks first."""
    chosen, purge, handle = filter_of(request), "purge" in request.POST, RegisteredHandle(request.actor, cache)
    remove = partial(handle.remove, purge=purge, pinned="pinned" in request.POST)
    if chosen or request.method != "POST":
        request.actor.require(ADMIN)
        if not chosen:
            raise BadInput("Choose a filter first, or clear the whole cache from its Manage page.")
        cache.store.require_changeable("remove")
        keys = handle.matching(chosen)
        if not _confirmed(request, keys):
            back = next_page(request, reverse("entries", args=[cache.name]))
            return _ask(
                request, "matching", cache, keys, filter=chosen.params(), back=back, pinned=handle.pin_warning(keys)
            )
        require_pins_confirmed(request, cache, keys, chosen)
        return _in_background(request, cache, "entries", lambda: remove(keys, rule=chosen))
    if ticked := list(dict.fromkeys(request.POST.getlist("key"))):
        request.actor.require(ADMIN if ticked[1:] else WRITE)
        _require_as_seen(cache, ticked[0], request.POST.get("seen"))
        tell_removed(request, cache, remove(ticked))
    else:
        tell(request, "No entry was ticked, so none was removed.")
    return go_back(request, "entries", cache.name)


def _require_as_seen(cache: RegisteredCache, key: str, sha256: str | None) -> None:
    """An entry's page says which file it showed, since a refresh may have put another reply there."""
    if sha256:
        with cache.store.reader() as reader:
            if (stored := reader.find(listed_key(key))) and stored.sha256 != sha256:
                raise BadInput("The entry has changed since you opened it, so it was not removed.", "changed")


@page(ADMIN, FORM)
def clear(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Clear what was counted. If the cache has changed, ask once more, and then leave what has come since."""
    cache.store.require_changeable("remove")
    form, purge, only, handle = request.POST, "purge" in request.POST, None, RegisteredHandle(request.actor, cache)
    if request.method != "POST" or purge or "selection" in form:
        with cache.store.reader() as reader:
            now = KeySet(reader.all_keys())
        only = (
            now
            if _confirmed(request, now)
            else confirmations.recall(cache, form.get("selection", ""))
            if "again" in form
            else None
        )
        if only is None:
            confirmations.remember(cache, now)
            return _ask(request, "clear", cache, now, pinned=handle.pin_warning(None))
    require_pins_confirmed(request, cache, only)
    return _in_background(
        request, cache, "cache", lambda: handle.clear(purge=purge, only=only, pinned="pinned" in form)
    )


def require_pins_confirmed(
    request: PageRequest, cache: RegisteredCache, keys: Collection[str] | None, rule: Filter | str = ""
) -> None:
    """Ask now, before the work goes to the background or any other part of it is done."""
    given = {name: name in request.POST for name in ("purge", "pinned")}
    RegisteredHandle(request.actor, cache).require_confirmed(keys, rule=rule, **given)


@page(ADMIN, FORM)
def prune_entries(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Remove the entries that were previewed, however the cache has been used since."""
    try:
        rule = rule_in(request)
    except BadInput as error:
        return manage_page(request, cache, 422, prune_error=error, prune=request.GET)
    handle, purge = RegisteredHandle(request.actor, cache), "purge" in request.POST
    keys = confirmations.recall(cache, request.POST.get("selection", ""))
    if keys is None:
        plan = handle.plan_prune(rule)
        confirmations.remember(cache, plan.keys)
        return _ask(request, "prune", cache, plan.keys, plan=plan, rule=rule)
    remove = partial(handle.remove, keys, purge=purge, reason="pruned", rule=rule.describe())
    return _in_background(request, cache, "manage", remove)


def rule_in(request: PageRequest) -> PruneRule:
    require_unit(request.GET.get("max_size"))
    return PruneRule.parse(request.GET)


@page(ADMIN, POST)
def restore(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Bring a batch back, or with `lift` allow the replies of one that has gone for good."""
    batch, handle = request.POST.get("batch") or None, RegisteredHandle(request.actor, cache)
    is_small = "lift" in request.POST or cache.store.trash.find(batch).entries <= SMALL_ENTRIES
    replace = "replace" in request.POST
    restored = in_background(cache, lambda: handle.restore(batch, replace=replace), small_input=is_small)
    if restored is None:
        return redirect("cache", cache.name)
    tell(request, restored.describe())
    return go_back(request, "cache", cache.name)


@page(ADMIN, FORM)
def empty_trash(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    count, selection = cache.store.trash.count_and_hash()
    if request.POST.get("selection") != selection:
        context: dict[str, Any] = {"count": count, "selection": selection, "asked_again": request.method == "POST"}
        return cache_page(request, "confirm/trash.html", cache, **context)
    tell(request, f"Deleted {counted(RegisteredHandle(request.actor, cache).empty_trash(selection))} for good.")
    return go_back(request, "manage", cache.name)


def _in_background(
    request: PageRequest, cache: RegisteredCache, back: str, remove: Callable[[], Removal]
) -> HttpResponse:
    """Go back with the result and its Undo if that comes soon, or else to the page that shows the job."""
    removal = in_background(cache, remove)
    if removal is None:
        return redirect("cache", cache.name)
    tell_removed(request, cache, removal)
    return go_back(request, back, cache.name)


def _confirmed(request: PageRequest, keys: Collection[str]) -> bool:
    """Whether the form was confirmed. A yes covers the entries that were counted in the question, and no others."""
    return request.method == "POST" and request.POST.get("selection") == selection_digest(keys)


def _ask(
    request: PageRequest, question: str, cache: RegisteredCache, keys: Collection[str], **context: object
) -> HttpResponse:
    context |= {"count": len(keys), "selection": selection_digest(keys), "asked_again": request.method == "POST"}
    return cache_page(request, f"confirm/{question}.html", cache, 200, **context)


def tell_removed(request: PageRequest, cache: RegisteredCache, removal: Removal) -> None:
    undo = (cache, removal.batch) if removal.batch and request.actor.is_admin else None
    tell(request, removal.describe(), undo=undo)
