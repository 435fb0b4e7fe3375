"""A cache's own page, and the page that manages it."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from itertools import islice

from django.core.paginator import Paginator
from django.db.models import Sum
from django.http import HttpResponse
from django.utils import timezone

from cacheapp.core import wording
from cacheapp.core.errors import Unavailable
from cacheapp.formats import harnessr, layout
from cacheapp.providers import spending
from cacheapp.server import old_pins
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.background import audits
from cacheapp.server.caches import registry, verification
from cacheapp.server.index.filters import NONE
from cacheapp.server.models import LogLine, RegisteredCache
from cacheapp.server.pages import charts
from cacheapp.server.pages.base import PageRequest, address, cache_page, page
from cacheapp.server.proxy import upstreams
from cacheapp.server.stats import history
from cacheapp.stores import locations
from cacheapp.stores.opener import open_files
from cacheapp.stores.trash import Batch
from cacheapp.system import os_errors
from cacheapp.transfer import compare

# Hours in a bar, the number of bars, and how a bar's time is written.
_RANGES = {"48h": (1, 48, "%d %b %H:00"), "30d": (24, 30, "%d %b"), "1y": (168, 52, "%d %b %Y")}
_SPEND_BY = ("token", "model", "day")
_MODELS_SHOWN, _ACTIVITY_SHOWN, _BATCHES_SHOWN = 8, 12, 20


@page()
def summary(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    chosen = request.GET["range"] if request.GET.get("range") in _RANGES else "30d"
    hours_each, count, time_format = _RANGES[chosen]
    days = Counter(dict(cache.groups.values_list("day").annotate(count=Sum("entries"))))
    by_model = cache.groups.values_list("model").annotate(count=Sum("entries")).order_by("-count", "model")
    # The two are read one after the other, and the index may have changed in between.
    total = max(1, days.total(), sum(count for _, count in by_model))
    models = [(model or NONE, count, f"{100 * count / total:.1f}") for model, count in by_model]
    spend_by = request.GET["spend"] if request.GET.get("spend") in _SPEND_BY else _SPEND_BY[0]
    recent_spend = history.spending(cache, by_day=spend_by == "day", days=(spend_days := hours_each * count // 24))
    digest = None
    if request.htmx.trigger != "live":
        history.measure_if_small(cache)
    with suppress(Unavailable):
        if cache.store.frozen and request.htmx.trigger != "live":
            audits.refresh_if_small(cache)
        digest = _frozen_digest(cache) if cache.store.frozen else None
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
        savings=history.savings(cache),
        spent=next(iter(spending.spend_by(history.spending(cache, by_day=False))), None),
        spend=[(getattr(row, spend_by), row) for row in spending.spend_by(recent_spend, spend_by)],
        spend_by=spend_by,
        spend_since=wording.day(timezone.now() - timedelta(days=spend_days - 1)),
        spend_choices=_SPEND_BY,
        tokens_held=cache.groups.aggregate(total=Sum("tokens", default=0))["total"],
        activity=cache.activity.order_by("-time", "-pk")[:_ACTIVITY_SHOWN],
        digest=digest,
        has_repeats=cache.repeated_at and timezone.now() - cache.repeated_at < timedelta(days=7),
        address=address(request),
        upstreams=upstreams.for_cache(cache),
    )


@page(ADMIN)
def manage(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    return manage_page(request, cache)


def manage_page(request: PageRequest, cache: RegisteredCache, status: int = 200, **context: object) -> HttpResponse:
    with os_errors.translated(f"read the trash of {cache.name}"):
        batches = cache.store.trash.batches() if cache.store.can.remove and not cache.store.why_missing() else []
        shown = Paginator(batches, _BATCHES_SHOWN).get_page(request.GET.get("page"))
        lines = {
            line.batch: line for line in LogLine.objects.filter(cache=cache, batch__in=[each.name for each in shown])
        }
        rows = [(batch, batch.entries, lines.get(batch.name), _previews(batch)) for batch in shown]
    context["sources"] = registry.visible(request.actor).filter(format=cache.format, trusted=True).exclude(pk=cache.pk)
    context["tombstones"] = [] if cache.store.why_missing() else cache.store.bare_tombstones()
    context["verification"] = last = verification.last(cache)
    context["digest"] = last and audits.current_digest(cache)
    context["pins"] = old_pins.move_and_list(cache)
    context.setdefault("limit", cache.limit.as_typed() if cache.limit else {})
    history.measure_if_small(cache)
    return cache_page(request, "manage.html", cache, status, batches=rows, page=shown, **context)


def _previews(batch: Batch) -> list[tuple[str, str]]:
    """The first few entries of a batch: each key, and how its reply starts."""
    with batch.reader() as reader:
        return [(key, compare.preview(compare.reply_text(reader, key))) for key in islice(reader.all_keys(), 3)]


def _frozen_digest(cache: RegisteredCache) -> str | None:
    """The digest, remembered: the page is asked for every few seconds, and a large list takes a while to hash."""
    found = locations.medium_at(cache.store.location).info(layout.CHECKSUMS)
    return found and _digest_of(cache.store.location, found.stamp)


@lru_cache(maxsize=64)
def _digest_of(root: str, stamp: int) -> str | None:
    return open_files(root, harnessr.FORMAT).frozen_digest()
