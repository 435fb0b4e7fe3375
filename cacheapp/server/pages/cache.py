"""A cache's own page, and the page that manages it."""

from collections import Counter
from contextlib import suppress
from functools import lru_cache

from django.db.models import Sum
from django.http import HttpResponse

from cacheapp import files
from cacheapp.core.errors import Unavailable
from cacheapp.server.models import Cache
from cacheapp.server.pages import charts
from cacheapp.server.pages.base import PageRequest, address, cache_page, page
from cacheapp.server.services import audits, caches, history, jobs, presence, upstreams
from cacheapp.server.services.access import ADMIN
from cacheapp.server.services.filters import NONE
from cacheapp.server.services.savings import savings
from cacheapp.stores import media, sums

# Hours in a bar, the number of bars, and how a bar's time is written.
_RANGES = {"48h": (1, 48, "%d %b %H:00"), "30d": (24, 30, "%d %b"), "1y": (168, 52, "%d %b %Y")}
_MODELS_SHOWN, _ACTIVITY_SHOWN, _BATCHES_SHOWN = 8, 12, 20


@page()
def summary(request: PageRequest, cache: Cache) -> HttpResponse:
    chosen = request.GET["range"] if request.GET.get("range") in _RANGES else "30d"
    hours_each, count, time_format = _RANGES[chosen]
    days = Counter(dict(cache.groups.values_list("day").annotate(count=Sum("entries"))))
    by_model = cache.groups.values_list("model").annotate(count=Sum("entries")).order_by("-count", "model")
    models = [(model or NONE, count, f"{100 * count / days.total():.1f}") for model, count in by_model]
    digest = None
    with suppress(Unavailable):
        digest = None if cache.read_only or presence.why_missing(cache) else _frozen_digest(cache)
    return cache_page(
        request,
        "cache.html",
        cache,
        ranges=list(_RANGES),
        range=chosen,
        traffic=charts.traffic(history.periods(cache, hours_each, count), time_format),
        dates=charts.by_date(Counter({day: count for day, count in days.items() if day})),
        undated=days[0],
        models=models[:_MODELS_SHOWN],
        other_models=len(models[_MODELS_SHOWN:]),
        savings=savings(cache),
        tokens_held=cache.groups.aggregate(total=Sum("tokens", default=0))["total"],
        activity=cache.activity.order_by("-time", "-pk")[:_ACTIVITY_SHOWN],
        digest=digest,
        job=jobs.shown(cache),
        audit=audits.last(cache, with_report=False),
        address=address(request),
        upstreams=upstreams.for_cache(cache),
    )


@page(ADMIN)
def manage(request: PageRequest, cache: Cache) -> HttpResponse:
    return manage_page(request, cache)


def manage_page(request: PageRequest, cache: Cache, status: int = 200, **context: object) -> HttpResponse:
    with files.explained(f"read the trash of {cache.name}"):
        batches = [] if cache.read_only or presence.why_missing(cache) else cache.store.trash.batches()
        shown = [(batch, batch.entries) for batch in batches[:_BATCHES_SHOWN]]
    context["sources"] = caches.visible(request.actor).filter(format=cache.format, trusted=True).exclude(pk=cache.pk)
    return cache_page(request, "manage.html", cache, status, batches=shown, older=len(batches) - len(shown), **context)


def _frozen_digest(cache: Cache) -> str | None:
    """The page is asked for every few seconds, and the list of a large cache takes a while to hash."""
    found = media.at(cache.path).info(sums.PATH)
    return found and _digest_of(cache.path, found.stamp)


@lru_cache(maxsize=64)
def _digest_of(root: str, stamp: int) -> str | None:
    return sums.frozen_digest(root)
