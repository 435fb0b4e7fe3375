"""`/healthz`, which is open, and `/metrics` for Prometheus, which takes a token."""

from collections.abc import Iterator
from dataclasses import asdict

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from cacheapp.core.counts import COUNTERS
from cacheapp.core.errors import CacheappError
from cacheapp.gateway import shared_calls
from cacheapp.server import problems
from cacheapp.server.api.base import BearerToken
from cacheapp.server.auth import tokens
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.summary import summarise
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import budgets, history
from cacheapp.server.stats.ledger import ledger

_GAUGES = {
    "entries": "Entry files, usable or not.",
    "bytes": "Size of the entry files.",
    "disk_bytes": "What the cache takes on the disk, trash included.",
    "frozen": "1 if the cache is frozen.",
    "trusted": "1 if the cache answers look-ups.",
    "missing": "1 if the directory is missing or unmounted.",
}
_SPENDING = {
    "spent_dollars": ("dollars", "What the calls cost whose price is known."),
    "paid_calls": ("calls", "Calls that a model answered."),
    "unpriced_calls": ("unpriced", "Paid calls with no known price, or no token counts."),
}


class _Figures(Collector):
    """Each cache's figures come from the database, so every worker reports the same totals."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    def collect(self) -> Iterator[Metric]:
        described = [asdict(summarise(cache).facts) for cache in registry.visible(self._actor)]
        for name in (*COUNTERS, *_GAUGES):
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            meaning = _GAUGES.get(name, f"{name.replace('_', ' ').capitalize()} since the last clear.")
            family = kind(f"cacheapp_{name}", meaning, labels=["cache"])
            for cache in described:
                family.add_metric([cache["name"]], float(cache[name] or 0))
            yield family
        yield from self._spending()
        if self._actor.is_owner:
            yield from self._budgets()
        if self._actor.cache_ids is None:
            meaning = "Requests to the proxy that wait for a model's reply, in the worker that answered."
            yield GaugeMetricFamily("cacheapp_proxy_waiting", meaning, value=shared_calls.waiting_callers())

    def _spending(self) -> Iterator[Metric]:
        """Prometheus gives the days, as in `increase(cacheapp_spent_dollars_total[1d])`."""
        caches = registry.visible(self._actor)
        rows = [(cache.name, row) for cache in caches for row in history.spending(cache, by_day=False)]
        for name, (field, meaning) in _SPENDING.items():
            family = CounterMetricFamily(f"cacheapp_{name}", meaning, labels=["cache", "token", "model"])
            for cache_name, row in rows:
                family.add_metric([cache_name, row.token, row.model], getattr(row, field))
            yield family

    def _budgets(self) -> Iterator[Metric]:
        limits = GaugeMetricFamily("cacheapp_budget_dollars", "A token's budget for a month.", labels=["token"])
        meaning = "What a token has cost the server's keys this month."
        used, charges = (
            GaugeMetricFamily("cacheapp_budget_used_dollars", meaning, labels=["token"]),
            budgets.this_month(),
        )
        for token in tokens.listed(self._actor).filter(revoked=None):
            used.add_metric([token.shown_name], charges[token.pk].dollars)
            if token.budget is not None:
                limits.add_metric([token.shown_name], token.budget)
        yield from (limits, used)


@require_safe
def health(request: HttpRequest) -> HttpResponse:
    try:
        RegisteredCache.objects.exists()
    except DatabaseError:
        return problems.problem("unavailable", "The database does not answer.")
    return JsonResponse({"status": "ok"})


@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        actor = BearerToken()(request)
    except CacheappError as error:
        return problems.from_error(error)
    ledger.flush()
    registry = CollectorRegistry()
    registry.register(_Figures(actor))
    encode, content_type = choose_encoder(request.META.get("HTTP_ACCEPT", ""))
    return HttpResponse(encode(registry), content_type=content_type)
