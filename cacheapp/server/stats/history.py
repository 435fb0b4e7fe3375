"""A cache's counters in the database: totals, by hour, by model and by entry."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import F, Sum
from django.db.models.functions import Greatest
from django.utils import timezone

from cacheapp.core.counts import COUNTERS, SAVING_COUNTERS, Counts, Saving, hit_rate
from cacheapp.providers import prices
from cacheapp.server import database
from cacheapp.server.models import Activity, IndexedEntry, RegisteredCache, ShelvedUse
from cacheapp.stores.trash import KEEP

HOUR = 60 * 60
KEPT_HOURS = 400 * 24
KEPT_ACTIVITY = 200
_MOST_MODELS = 1_000


@dataclass(frozen=True, slots=True)
class Period:
    start: datetime
    hits: int = 0
    misses: int = 0
    writes: int = 0
    legacy_hits: int = 0

    @property
    def hit_rate(self) -> float | None:
        return hit_rate(self.hits, self.misses)


def add(cache: RegisteredCache, counts: Counts, when: float, sign: int = 1) -> None:
    """Add counts to the totals, the hour and the savings, or take them out. Call it inside a transaction."""
    if not counts:
        return
    increases = {name: Greatest(F(name) + sign * getattr(counts, name), 0) for name in COUNTERS}
    RegisteredCache.objects.filter(pk=cache.pk).update(**increases)
    hour = int(min(max(when, 0), time.time()) // HOUR)
    if not cache.traffic.filter(hour=hour).update(**increases) and sign > 0:
        cache.traffic.create(hour=hour, **counts.totals())
    for model, saving in counts.saved.items():
        numbers = {name: getattr(saving, name) for name in SAVING_COUNTERS}
        changes = {name: Greatest(F(name) + sign * by, 0) for name, by in numbers.items()}
        if (
            not cache.savings.filter(model=model).update(**changes)
            and sign > 0
            and cache.savings.count() < _MOST_MODELS
        ):
            cache.savings.create(model=model, **numbers)


def add_entry_hits(cache: RegisteredCache, hits: Mapping[str, int], when: float) -> None:
    database.execute_many(
        f"UPDATE {IndexedEntry._meta.db_table} SET hits = CASE WHEN hits > %s THEN hits + %s ELSE 0 END, last_used = "
        "CASE WHEN last_used > %s THEN last_used ELSE %s END WHERE cache_id = %s AND key = %s",
        [(-count, count, when, when, cache.pk, key) for key, count in hits.items()],
    )


def add_activity(cache: RegisteredCache, items: Iterable[tuple[float, str, str, str, str, str]]) -> None:
    """Append to the recent activity. Each item is a time, a kind, a key, an actor, a detail and a request."""
    database.execute_many(
        f"INSERT INTO {Activity._meta.db_table} (cache_id, time, kind, key, actor, detail, request) "
        "VALUES (%s, %s, %s, %s, %s, %s, %s)",
        [(cache.pk, *item) for item in items],
    )
    oldest = cache.activity.order_by("-pk").values_list("pk", flat=True)[KEPT_ACTIVITY : KEPT_ACTIVITY + 1]
    for pk in oldest:
        cache.activity.filter(pk__lte=pk).delete()


def reset(cache: RegisteredCache, when: float) -> None:
    """Zero the counters, as R does on a clear. Only later increases of the usage reports count."""
    with database.write_transaction():
        RegisteredCache.objects.filter(pk=cache.pk).update(cleared_at=when, **dict.fromkeys(COUNTERS, 0))
        for rows in (cache.traffic, cache.savings, cache.activity, ShelvedUse.objects.filter(cache=cache)):
            rows.all().delete()


def trim(cache: RegisteredCache) -> None:
    cache.traffic.filter(hour__lt=int(time.time() // HOUR) - KEPT_HOURS).delete()
    ShelvedUse.objects.filter(cache=cache, shelved__lt=timezone.now() - KEEP).delete()


def periods(cache: RegisteredCache, hours_each: int, count: int) -> list[Period]:
    """The last `count` periods, oldest first. The last is the one under way."""
    first = int(time.time() // HOUR) // hours_each - count + 1
    recent = cache.traffic.filter(hour__gte=first * hours_each).annotate(period=F("hour") / hours_each)
    totals = {row[0]: row[1:] for row in recent.values_list("period").annotate(*(Sum(name) for name in COUNTERS))}
    epoch, length = datetime.fromtimestamp(0, UTC), timedelta(hours=hours_each)
    return [Period(epoch + number * length, *totals.get(number, ())) for number in range(first, first + count)]


def savings(cache: RegisteredCache) -> prices.Savings:
    rows = cache.savings.values_list("model", *SAVING_COUNTERS)
    return prices.savings({model: Saving(*numbers) for model, *numbers in rows}, cache.hits)
