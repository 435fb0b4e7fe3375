"""The runs of a registered cache, attached recordings included, with their calls indexed in a table.

The records are the truth. A run is indexed when it is first asked about, and after that only what it has gained.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from itertools import islice

from django.db import IntegrityError
from django.db.models import Count, Max, Q, QuerySet, Sum
from django.utils import timezone

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import ReadOnly
from cacheapp.core.limits import MAX_INTEGER, MIB
from cacheapp.providers.prices import OwnPrice
from cacheapp.runs.log.base import History, RunLog
from cacheapp.runs.log.on_medium import FileRunLog, holds_calls, parse_call
from cacheapp.runs.record import HIT, MISS, UNCACHED, RunCall, RunHeader, RunRecord, Totals
from cacheapp.server import database, own_prices
from cacheapp.server.models import IndexedCall, IndexedRun, RegisteredCache
from cacheapp.server.recordings import as_runs
from cacheapp.stores.versions import HASH_DIGITS

_COLUMNS = ("time", "key", "draw", "outcome", "reply", "cost", "is_paid", "line")
_INSERT = (
    f"INSERT INTO {IndexedCall._meta.db_table} (run_id, {', '.join(_COLUMNS)}) VALUES ({', '.join(['%s'] * 9)}) "
    "ON CONFLICT (run_id, time, key, draw) DO UPDATE SET "
    + ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[3:])
)
_ROWS_AT_ONCE, _SEARCHED_RUNS, _SEARCH_SECONDS = 4_000, 200, 0.3
_ALWAYS_SEARCHED = 5
_UNENDED = "unended"
_priced_totals: BoundedMemo[object, Totals] = BoundedMemo(4 * MIB)


class IndexedRunLog(RunLog):
    """For reading. `caches.runs` writes records."""

    def __init__(self, cache: RegisteredCache) -> None:
        cache.store.require_present()
        self._cache, self.recordings = cache, as_runs.records(cache)
        self._files = FileRunLog(cache.store.medium) if cache.store.medium else None

    def headers(self, most: int | None = None) -> list[RunHeader]:
        return list(map(self._with_totals, self.stored_headers(most)))

    def get(self, run_id: str) -> RunHeader | None:
        if run_id in self.recordings:
            return self.recordings[run_id].header
        header = self._files.stored_header(run_id) if self._files else None
        return header and self._with_totals(header)

    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        if header.id in self.recordings or not self._files:
            return self.recordings[header.id]
        record = self._files.read(header, requests=requests)
        if not requests or all(call.cause for call in record.calls if call.outcome == MISS):
            return record
        told = IndexedCall.objects.filter(run__cache=self._cache, run__run=header.id, cause__isnull=False)
        causes = {row[:3]: row[3] for row in told.values_list("time", "key", "draw", "cause")}
        return record.with_calls(
            replace(call, cause=causes[call.identity])
            for call in record.calls
            if call.identity in causes and not call.cause
        )

    def save_header(self, header: RunHeader) -> None:
        raise ReadOnly("This log only reads.")

    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        raise ReadOnly("This log only reads.")

    def save_causes(self, run_id: str, calls: Sequence[RunCall]) -> None:
        """They are kept in the table, since reading a cache changes no byte of it."""
        if calls and (header := self.get(run_id)):
            run = self.index(header)
            with database.write_transaction():
                database.execute_many(
                    f"UPDATE {IndexedCall._meta.db_table} SET cause = %s "
                    "WHERE run_id = %s AND time = %s AND key = %s AND draw = %s AND cause IS NULL",
                    [(json.dumps(call.cause), run.pk, *call.identity) for call in calls],
                )

    def history(self, other_than: str) -> History:
        return self._files.history(other_than) if self._files else super().history(other_than)

    def why_incomplete(self) -> str | None:
        return self._files.why_incomplete() if self._files else None

    def calls(self, header: RunHeader) -> QuerySet[IndexedCall]:
        return self.index(header).calls.order_by("time")

    def page(self, header: RunHeader, outcome: str, start: int, count: int, *, text: bool) -> list[RunCall]:
        """Some of a run's calls, without reading the rest. With `text`, they have their requests and causes."""
        rows = self.calls(header).filter(outcome=outcome) if outcome else self.calls(header)
        calls = [call.priced(self._own_prices) for call in _parsed(rows[start : start + count])]
        if header.id in self.recordings:
            whole = {call.identity: call for call in self.recordings[header.id].calls}
            return [whole.get(call.identity, call) for call in calls]
        return self._files.with_text(header, calls) if self._files and text else calls

    def users_of(self, key: str, reply: str | None) -> tuple[list[tuple[RunHeader, RunCall]], bool]:
        """The latest runs that got a reply, and whether every run was searched."""
        headers, searched, give_up = self.stored_headers(_SEARCHED_RUNS + 1), {}, time.monotonic() + _SEARCH_SECONDS
        for place, header in enumerate(headers[:_SEARCHED_RUNS]):
            if place < _ALWAYS_SEARCHED or time.monotonic() < give_up:
                searched[self.index(header).pk] = header
        rows = IndexedCall.objects.filter(key=key, run__in=searched, reply__in=["", (reply or "")[:HASH_DIGITS]])
        firsts = dict(rows.order_by("-time").values_list("run", "line"))
        found = ((header, parse_call(firsts[pk].encode())) for pk, header in searched.items() if pk in firsts)
        return [(header, call) for header, call in found if call], len(searched) == len(headers)

    def index(self, header: RunHeader) -> IndexedRun:
        """Bring a run's rows up to date."""
        own = IndexedRun.objects.filter(cache=self._cache, run=header.id)
        stamp, known = self._stamp(header), own.exclude(stamp="").last()
        if known and known.stamp == stamp:
            if stamp.startswith(_UNENDED):
                self._add_calls(known, header)
            return known
        # Another process may be reading the old rows, or indexing too, so the new ones count only when all are in.
        self._add_calls(run := own.create(cache=self._cache, run=header.id), header)
        told = list(known.calls.filter(cause__isnull=False).values("time", "key", "draw", "cause")) if known else []
        with database.write_transaction():
            for each in told:
                cause = each.pop("cause")  # type: ignore[misc]
                run.calls.filter(**each).update(cause=cause)
            if twin := own.filter(stamp=stamp).last():
                run.delete()
                return twin
            own.filter(~Q(stamp="") | Q(created__lt=timezone.now() - timedelta(hours=1))).delete()
            own.filter(pk=run.pk).update(stamp=stamp)
        return run

    def drop_deleted(self) -> None:
        """Forget the runs whose records have gone."""
        held = self.recordings.keys() | (self._files.files_by_run() if self._files else {}).keys()
        for run in IndexedRun.objects.filter(cache=self._cache).defer("offsets"):
            if run.run not in held:
                run.delete()

    def stored_headers(self, most: int | None = None) -> list[RunHeader]:
        found = {header.id: header for header in (self._files.stored_headers(most) if self._files else ())}
        found |= {run_id: record.header for run_id, record in self.recordings.items()}
        return sorted(found.values(), key=lambda header: header.started, reverse=True)[:most]

    def _stamp(self, header: RunHeader) -> str:
        """Changes when the rows must be made anew. Until a run ends, its files only grow."""
        parts: object
        if header.id in self.recordings or not self._files:
            parts = [(call.identity, call.outcome) for call in self.recordings[header.id].calls]
        elif header.ended is None:
            return f"{_UNENDED} {header.started}"
        else:
            parts = sorted(
                (name, info.stamp) for name, info in self._files.files(header.id).items() if holds_calls(name)
            )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _add_calls(self, run: IndexedRun, header: RunHeader) -> None:
        offsets: dict[str, int] = dict(run.offsets)
        if header.id in self.recordings or not self._files:
            calls = iter(self.recordings[header.id].calls)
        else:
            calls = filter(None, map(parse_call, self._files.lines(header.id, offsets, has_ended=bool(header.ended))))
        # The run's row is gone if another process has just indexed it anew.
        with suppress(IntegrityError):
            while rows := [_row(run, call.priced()) for call in islice(calls, _ROWS_AT_ONCE)]:
                with database.write_transaction():
                    database.execute_many(_INSERT, rows)
        if offsets != run.offsets:
            IndexedRun.objects.filter(pk=run.pk).update(offsets=offsets)

    def _with_totals(self, header: RunHeader) -> RunHeader:
        return self.with_own_prices(header if header.ended is not None else self._added_up(header))

    def with_own_prices(self, header: RunHeader) -> RunHeader:
        """The header with an admin's prices in its totals. The record itself never has them."""
        if not (header.totals.unpriced and (own := self._own_prices)):
            return header
        if (totals := _priced_totals.get(version := (self._cache.pk, header.id, header.totals, *own.items()))) is None:
            lines = self.calls(header).filter(cost=None).values_list("line", flat=True).iterator()
            totals = header.totals.with_own_prices(filter(None, (parse_call(line.encode()) for line in lines)), own)
            _priced_totals.put(version, totals, 100 * len(own))
        return replace(header, totals=totals)

    @cached_property
    def _own_prices(self) -> dict[str, OwnPrice]:
        return own_prices.listed()

    def _added_up(self, header: RunHeader) -> RunHeader:
        """Add up the calls of a run that has not ended."""
        paid, spared = Q(is_paid=True), Q(outcome=HIT)
        found = self.index(header).calls.aggregate(
            last=Max("time", default=0.0),
            **{outcome: Count("pk", filter=Q(outcome=outcome)) for outcome in (HIT, MISS, UNCACHED)},
            repeats=Count("pk", filter=Q(draw__gt=0)),
            paid=Count("pk", filter=paid),
            spent=Sum("cost", filter=paid),
            saved=Sum("cost", filter=spared),
            unpriced=Count("pk", filter=(paid | spared) & Q(cost=None)),
        )
        counts = found[HIT], found[MISS], found[UNCACHED]
        sums = (found[name] if found[count] else 0.0 for name, count in (("spent", "paid"), ("saved", HIT)))
        spent, saved = (each and round(each, 10) for each in sums)
        # Of the calls that share a group, the table knows only those that are a later draw.
        totals = Totals(sum(counts), *counts, spent, saved, found["unpriced"], found["repeats"])
        return replace(header, totals=totals, updated=max(header.updated, found["last"]))


def _row(run: IndexedRun, call: RunCall) -> tuple[object, ...]:
    reply = (call.reply or "")[:HASH_DIGITS] if call.has_entry else None
    figures = call.time, call.key, min(call.draw, MAX_INTEGER), call.outcome, reply, call.cost, call.is_paid
    return run.pk, *figures, json.dumps(call.to_json(), separators=(",", ":"))


def _parsed(rows: Iterable[IndexedCall]) -> list[RunCall]:
    return [call for row in rows if (call := parse_call(row.line.encode()))]
