"""Two caches side by side."""

from functools import lru_cache
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import render

from cacheapp.server.background import audits
from cacheapp.server.caches import registry
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import PageRequest, page
from cacheapp.stores.reader import Reader
from cacheapp.system import files
from cacheapp.transfer import compare

_PARTS = ("different", "only_a", "only_b", "same")
_PAGE_SIZE = 20
_PREVIEW = 300


@page()
def side_by_side(request: PageRequest) -> HttpResponse:
    names = request.GET.get("a"), request.GET.get("b")
    context: dict[str, Any] = {"caches": registry.visible(request.actor), "name_a": names[0], "name_b": names[1]}
    if names[0] and names[1]:
        a, b = registry.get(request.actor, names[0]), registry.get(request.actor, names[1])
        comparison = _current_comparison(a, b)
        counts = {part: len(getattr(comparison, part)) for part in _PARTS}
        first = next((part for part in _PARTS if counts[part]), _PARTS[0])
        shown = request.GET["show"] if request.GET.get("show") in _PARTS else first
        keys = Paginator(getattr(comparison, shown), _PAGE_SIZE).get_page(request.GET.get("page"))
        labels = ("Different replies", f"Only in {a.name}", f"Only in {b.name}", "The same in both")
        context |= {"a": a, "b": b, "shown": shown, "page": keys, "holder": b if shown == "only_b" else a}
        context["parts"] = [(part, label, counts[part]) for part, label in zip(_PARTS, labels, strict=True)]
        context["unread"] = comparison.unread[:5]
        with a.store.reader() as in_a, b.store.reader() as in_b:
            context["rows"] = [(key, _shown(shown, [(a, in_a), (b, in_b)], key)) for key in keys]
    return render(request, "compare.html", context)


def _shown(part: str, sides: list[tuple[RegisteredCache, Reader]], key: str) -> object:
    if part != "different":
        return compare.reply_text(sides[part == "only_b"][1], key)[:_PREVIEW]
    marked = compare.marked(*(compare.reply_text(reader, key) for _, reader in sides))
    return [(cache, pieces) for (cache, _), pieces in zip(sides, marked, strict=True)]


def _current_comparison(a: RegisteredCache, b: RegisteredCache) -> compare.Comparison:
    a.store.require_present()
    b.store.require_present()
    with files.translate_os_errors(f"compare {a.name} with {b.name}"):
        return _compare(a, b, audits.fingerprint_of(a) + audits.fingerprint_of(b))


@lru_cache(maxsize=1)
def _compare(a: RegisteredCache, b: RegisteredCache, fingerprints: str) -> compare.Comparison:
    with a.store.reader() as first, b.store.reader() as second:
        return compare.compare(first, second)
