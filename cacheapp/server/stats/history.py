"""A cache's figures in the database: its size, and its counters in all, by hour, by model and by entry."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db import connection
from django.db.models import F, Model, Sum, Value
from django.utils import timezone

from cacheapp.core import wording
from cacheapp.core.counts import COUNTERS, MAX_PRICE_TIERS, TOKEN_COUNTERS, BilledTokens, Counts, hit_rate
from cacheapp.core.errors import Unavailable
from cacheapp.providers.spending import Savings, Spend, priced_savings, priced_spend
from cacheapp.server import database, own_prices
from cacheapp.server.index import indexer
from cacheapp.server.models import (
    Activity,
    IndexedEntry,
    RegisteredCache,
    SavedTokens,
    ShelvedUse,
    SpentTokens,
    Traffic,
)
from cacheapp.stores.file_store import DiskUse
from cacheapp.stores.trash import KEEP

HOUR = 60 * 60
KEPT_HOURS = 400 * 24
KEPT_ACTIVITY = 200


_SMALL_BYTES = 20_000_000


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
    totals, hour = counts.totals(), int(min(max(when, 0), time.time()) // HOUR)
    _increase(RegisteredCache, {"id": cache.pk}, totals, sign)
    if not _increase(Traffic, {"cache_id": cache.pk, "hour": hour}, totals, sign) and sign > 0:
        cache.traffic.create(hour=hour, **totals)
    for price_tier, saving in counts.saved.items():
        numbers = {name: getattr(saving, name) for name in TOKEN_COUNTERS}
        is_known = _increase(SavedTokens, {"cache_id": cache.pk, "model": price_tier}, numbers, sign)
        if not is_known and sign > 0 and cache.savings.count() < MAX_PRICE_TIERS:
            cache.savings.create(model=price_tier, **numbers)


def add_spent(cache: RegisteredCache, actor: str, spent: Mapping[str, BilledTokens], when: float) -> None:
    """Call it inside a transaction."""
    day = int(min(max(when, 0), time.time()) // (24 * HOUR))
    for price_tier, tokens in spent.items():
        numbers = {name: getattr(tokens, name) for name in TOKEN_COUNTERS}
        where: dict[str, int | str] = {"cache_id": cache.pk, "day": day, "actor": actor, "model": price_tier}
        if not _increase(SpentTokens, where, numbers, 1):
            SpentTokens.objects.create(**where, **numbers)


def _increase(table: type[Model], where: Mapping[str, int | str], by: Mapping[str, int], sign: int) -> bool:
    """Add to a row's columns, down to no less than 0. Says whether it is there. The ORM is far slower."""
    changes = ", ".join(f"{name} = CASE WHEN {name} > %s THEN {name} + %s ELSE 0 END" for name in by)
    amounts = [each for amount in by.values() for each in (-sign * amount, sign * amount)]
    with connection.cursor() as cursor:
        condition = " AND ".join(f"{name} = %s" for name in where)
        cursor.execute(f"UPDATE {table._meta.db_table} SET {changes} WHERE {condition}", [*amounts, *where.values()])
        return bool(cursor.rowcount)


def add_entry_hits(cache: RegisteredCache, hits: Mapping[str, int], when: float) -> int:
    """Returns how many of the keys have a row. In a rerun nearly all have one hit, so they take one statement."""
    by_count, changed = defaultdict[int, list[str]](list), 0
    for key, count in hits.items():
        by_count[count].append(key)
    with connection.cursor() as cursor:
        for count, keys in by_count.items():
            among, params = database.among("key", keys)
            cursor.execute(
                f"UPDATE {IndexedEntry._meta.db_table} SET hits = CASE WHEN hits > %s THEN hits + %s ELSE 0 END, "
                f"last_used = CASE WHEN last_used > %s THEN last_used ELSE %s END WHERE cache_id = %s AND {among}",
                (-count, count, when, when, cache.pk, *params),  # type: ignore[arg-type]
            )
            changed += cursor.rowcount
    return changed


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
        for rows in (cache.traffic, cache.savings, cache.activity):
            rows.all().delete()
        ShelvedUse.objects.filter(cache=cache).update(hits=0)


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


def savings(cache: RegisteredCache) -> Savings:
    rows = cache.savings.values_list("model", *TOKEN_COUNTERS)
    return priced_savings({model: BilledTokens(*numbers) for model, *numbers in rows}, cache.hits, own_prices.listed())


def spending(cache: RegisteredCache, *, by_day: bool = True, days: int | None = None) -> list[Spend]:
    """By token and model, and by day unless that is turned off. `days` keeps only so many of the latest."""
    rows = cache.spending.filter(day__gt=int(time.time() // (24 * HOUR)) - days) if days else cache.spending.all()
    sums = rows.values_list(F("day") if by_day else Value(0), "actor", "model").annotate(
        *(Sum(name) for name in TOKEN_COUNTERS)
    )
    found = (
        (wording.day(day * 24 * HOUR) if by_day else "", actor, tier, BilledTokens(*map(int, numbers)))
        for day, actor, tier, *numbers in sums
    )
    return priced_spend(found, own_prices.listed())


def measure(cache: RegisteredCache) -> DiskUse:
    use = cache.store.disk_use()
    if (cache.disk_bytes, cache.trash_bytes) != (use.total, use.trash):
        cache.disk_bytes, cache.trash_bytes = use.total, use.trash
        RegisteredCache.objects.filter(pk=cache.pk).update(disk_bytes=use.total, trash_bytes=use.trash)
    return use


def measure_if_small(cache: RegisteredCache) -> None:
    """Measure now if nobody would notice the wait. The rest is left to the watcher."""
    with suppress(Unavailable):
        if cache.store.is_on_disk and (cache.disk_bytes or 0) < _SMALL_BYTES and indexer.is_small(cache):
            measure(cache)
