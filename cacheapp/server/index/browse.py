"""Finds, counts and pages through a cache's entries in the index. Browsing counts as no look-up."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from django.db.models import BooleanField, Count, QuerySet
from django.db.models.expressions import RawSQL

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MIB
from cacheapp.server import database
from cacheapp.server.index import search, shared_prompts, terms
from cacheapp.server.index.filters import FACETS, Filter, facet_values
from cacheapp.server.index.indexer import batched
from cacheapp.server.index.rows import DAY, Facets
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.run_index import IndexedRunLog

SORTS = {"date": "created", "size": "size", "tokens": "tokens", "hits": "hits"}

COUNTED = 5_000
"""Up to this many matches are listed, counted and sorted. Beyond it, pages walk the sort order instead."""

_FEW = 50
_TRIED_AT_ONCE, _TRYING_SECONDS = 100, 0.15
_run_ids: BoundedMemo[object, tuple[list[int], int]] = BoundedMemo(48 * MIB)
_TABLE = IndexedEntry._meta.db_table


@dataclass(frozen=True, slots=True)
class Order:
    sort: str = "date"
    descending: bool = True

    @classmethod
    def parse(cls, text: str) -> "Order":
        """Parse an order: `?sort=size`, or `?sort=size-asc` for the smallest first."""
        sort = text.removesuffix("-asc") or "date"
        if sort not in SORTS:
            raise BadInput(f"`sort` must be one of {', '.join(SORTS)}, not {text!r:.40}.")
        return cls(sort, descending=not text.endswith("-asc"))

    def reversed(self) -> "Order":
        return Order(self.sort, not self.descending)

    def cursor(self, row: IndexedEntry) -> str:
        return f"{getattr(row, SORTS[self.sort])!r}_{row.pk}"


class Selection:
    """The entries that a filter matches. `limit=None` counts every match of a search, however many."""

    def __init__(self, cache: RegisteredCache, chosen: Filter, limit: int | None = COUNTED) -> None:
        self.cache, self.filter = cache, chosen
        rows = cache.groups.values_list("pk", "entries", *Facets._fields)
        self.groups = {row[0]: Facets(*row[2:]) for row in rows}
        self._sizes = {row[0]: row[1] for row in rows}
        self.cache_entries = sum(self._sizes.values())
        query = chosen.query(self.cache_entries)
        self.query = shared_prompts.with_shared(cache, query) if query else None
        self._prefix: str | None = None
        self.run_replies_elsewhere = 0
        """Of the chosen run's replies, those that are earlier versions or have gone."""
        # The entries of a run are listed whole, so a search among them is too.
        self._ids = self._search(self.query, None if chosen.run else limit) if self.query else None
        self.exact = self._ids is None or limit is None or bool(chosen.run) or len(self._ids) <= limit
        if not self.exact and self.query and self.total < _FEW:
            # The matches that were counted hardly meet the facets, so the count would say nothing.
            self._ids, self.exact = self._search(self.query, None), True
            del self._counts
        if chosen.run:
            in_run, self.run_replies_elsewhere = _ids_in_run(cache, chosen.run)
            self._ids = in_run if self._ids is None else sorted(set(in_run).intersection(self._ids))

    @cached_property
    def _counts(self) -> dict[int, int]:
        """Matches of the search in each group, before any facet is applied."""
        if self._ids is None:
            return self._sizes
        rows = IndexedEntry.objects.filter(_among("id", self._ids)).values_list("group").annotate(count=Count("*"))
        return {group: count for group, count in rows if group in self.groups}

    @cached_property
    def _failed_facets(self) -> dict[int, list[str]]:
        """For each group within the dates, the chosen facets that it does not satisfy."""
        days = self.filter.days()
        return {group: self.filter.failed_facets(facets) for group, facets in self.groups.items() if facets.day in days}

    @cached_property
    def _chosen_groups(self) -> list[int]:
        return [group for group, failed in self._failed_facets.items() if not failed]

    @property
    def total(self) -> int:
        """How many entries match: a lower bound, unless `exact`."""
        return sum(self._counts.get(group, 0) for group in self._chosen_groups)

    def facets(self) -> dict[str, Counter[str]]:
        """Count each facet's values, without its own choice, so that its other values stay in view."""
        counted: dict[str, Counter[str]] = {name: Counter() for name in FACETS}
        asked_for = {facets.model for facets in self.groups.values()}
        for group, failed in self._failed_facets.items():
            count = self._counts.get(group, 0)
            if len(failed) <= 1 and (count or not self.exact):
                values = facet_values(facets := self.groups[group])
                # A filter by model also matches the model that answered.
                values["model"] += {facets.served_model} & asked_for - {facets.model, ""}
                for name in failed or FACETS:
                    for value in values[name]:
                        counted[name][value] += count
        return counted

    def page(self, order: Order, cursor: str | None, limit: int) -> list[IndexedEntry]:
        """The rows after `cursor`. A cursor is a place in the order, so a deep page costs what the first does."""
        if self.query and not self.exact:
            tried = self._page_by_trying(self.query, order, cursor, limit)
            if tried is not None:
                return tried
        return _after(self._rows(), order, cursor, limit)

    def keys(self) -> list[str]:
        return sorted(self._rows().values_list("key", flat=True).iterator())

    @property
    def undecodable(self) -> int:
        """How many of the matches hold no entry at all."""
        kinds = ((self.groups[group], self._counts.get(group, 0)) for group in self._chosen_groups)
        return sum(count for facets, count in kinds if not facets.usable and "failed" not in facets.findings)

    @property
    def has_secrets(self) -> bool:
        return any("secret" in self.groups[group].findings and self._counts.get(group) for group in self._chosen_groups)

    def previews(self, rows: list[IndexedEntry], column: str = "text") -> dict[int, str]:
        query = self.query
        word = query.words[0].typed if query and query.words and column in dict(query.sides) else ""
        return search.previews(self.cache.pk, [row.pk for row in rows], word, column) if rows else {}

    def _page_by_trying(
        self, query: terms.Query, order: Order, cursor: str | None, limit: int
    ) -> list[IndexedEntry] | None:
        """Where many entries match, testing the next few is quicker than finding them all. None if it is not."""
        found: list[IndexedEntry] = []
        rows, prefix, give_up = self._rows(searched=False), self._prefix, time.monotonic() + _TRYING_SECONDS
        while batch := _after(rows, order, cursor, _TRIED_AT_ONCE):
            for row, matches in zip(batch, search.tried(self.cache.pk, query, (row.pk for row in batch)), strict=True):
                found += [row] if matches or (prefix and row.key.startswith(prefix)) else []
                if len(found) == limit or time.monotonic() > give_up:
                    return found if len(found) == limit else None
            if len(found) < _TRIED_AT_ONCE // 20:
                return None
            cursor = order.cursor(batch[-1])
        return found

    def _rows(self, *, searched: bool = True) -> QuerySet[IndexedEntry]:
        """Starts from whichever is few: the matches, the chosen groups' entries, or else the sort order."""
        groups, rows = self._chosen_groups, IndexedEntry.objects.all()
        in_groups = [_among("group_id", groups, indexed=False)] if len(groups) < len(self.groups) else []
        if self._ids is not None and self.exact:
            return rows.filter(_among("id", self._ids), *in_groups)
        if in_groups and sum(self._sizes[group] for group in groups) <= COUNTED:
            rows = rows.filter(_among("group_id", groups))
        else:
            rows = rows.filter(*in_groups, cache=self.cache)
            if (self.filter.since or self.filter.until) and (days := self.filter.days()):
                rows = rows.filter(created__gte=days.start * DAY, created__lt=days.stop * DAY)
        if self.query is None or not searched:
            return rows
        sql, params = search.condition(self.cache.pk, self.query, f"{_TABLE}.id")
        if prefix := self._prefix:
            sql, params = f"({sql}) OR {_TABLE}.key LIKE %s", [*params, f"{prefix}%"]
        return rows.filter(RawSQL(sql, params, output_field=BooleanField()))

    def _search(self, query: terms.Query, limit: int | None) -> list[int]:
        most = limit and limit + 1
        # If the last word alone has more matches than are counted, the words that start with it need not be merged.
        ids = set(search.matching_ids(self.cache.pk, query.finished(), most)) if most else set()
        if len(ids) != most:
            ids = set(search.matching_ids(self.cache.pk, query, most))
        self._prefix = self.filter.key_prefix(text_matches=bool(ids))
        if prefix := self._prefix:
            keyed = IndexedEntry.objects.filter(cache=self.cache, key__range=(prefix, prefix + "g"))
            ids.update(keyed.values_list("pk", flat=True)[:most])
        return sorted(ids)


def _ids_in_run(cache: RegisteredCache, reference: str) -> tuple[list[int], int]:
    """The entries that hold the replies which a run got, and how many of those replies are no entries."""
    log = IndexedRunLog(cache)
    header = log.find(reference)
    if (found := _run_ids.get(version := (cache.pk, cache.revision, header.id, header.totals))) is None:
        got, ids = set(log.calls(header).exclude(reply=None).values_list("key", "reply")), list[int]()
        for keys in batched(sorted({key for key, _ in got})):
            rows = IndexedEntry.objects.filter(cache=cache, key__in=keys).values_list("pk", "key", "reply")
            ids += (pk for pk, key, reply in rows if not reply or {(key, reply), (key, "")} & got)
        _run_ids.put(version, found := (sorted(ids), len(got) - len(ids)), 40 * len(ids))
    return found


def _after(rows: QuerySet[IndexedEntry], order: Order, cursor: str | None, limit: int) -> list[IndexedEntry]:
    column = SORTS[order.sort]
    sign, beyond = ("-", "lt") if order.descending else ("", "gt")
    rows = rows.order_by(sign + column, sign + "pk")
    if not cursor:
        return list(rows[:limit])
    value, pk = _parse_cursor(cursor)
    ties = list(rows.filter(**{column: value, f"pk__{beyond}": pk})[:limit])
    return ties + list(rows.filter(**{f"{column}__{beyond}": value})[: limit - len(ties)])


def _among(column: str, ids: list[int], *, indexed: bool = True) -> RawSQL:
    return RawSQL(*database.among(f"{_TABLE}.{column}", ids, indexed=indexed), output_field=BooleanField())


def _parse_cursor(cursor: str) -> tuple[float, int]:
    try:
        value, pk = cursor.split("_")
        if math.isfinite(float(value)) and abs(float(value)) < 2**62 and 0 <= int(pk) < 2**62:
            return float(value), int(pk)
    except ValueError:
        pass
    raise BadInput(f"{cursor!r:.60} is not a cursor. Use the `next` of an earlier page.")
