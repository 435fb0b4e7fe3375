"""The geometry of the charts. Templates draw them as SVG, on a canvas of 100 by 100."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from cacheapp.core import wording
from cacheapp.server.stats.history import Period

_MOST_BARS = 60
_EPOCH = date(1970, 1, 1)


@dataclass(frozen=True, slots=True)
class Segment:
    kind: str
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class Bar:
    x: float
    width: float
    title: str
    segments: list[Segment]
    query: str = ""


@dataclass(frozen=True, slots=True)
class Chart:
    bars: list[Bar]
    ticks: list[str]
    labels: list[str]


def traffic(periods: Sequence[Period], time_format: str) -> Chart | None:
    columns = [
        {"hit": max(0, each.hits - each.legacy_hits), "legacy": each.legacy_hits, "miss": each.misses}
        for each in periods
    ]
    labels = [each.start.strftime(time_format) for each in periods]
    titles = [
        f"{label}: {wording.counted(each.hits, 'hit')}"
        + f" ({each.legacy_hits:,} legacy)" * bool(each.legacy_hits)
        + f", {wording.counted(each.misses, 'miss', 'misses')}"
        for label, each in zip(labels, periods, strict=True)
    ]
    return _chart(columns, labels, titles, [""] * len(periods))


def by_date(entries_by_day: Counter[int]) -> Chart | None:
    """Bars of a day, or of several where the entries span more days than there is room for."""
    if not entries_by_day:
        return None
    last = max(entries_by_day)
    days = max(14, last - min(entries_by_day) + 1)
    step = math.ceil(days / _MOST_BARS)
    totals = Counter[int]()
    for day, count in entries_by_day.items():
        totals[(last - day) // step] += count
    columns, labels, titles, queries = [], [], [], []
    for back in reversed(range(math.ceil(days / step))):
        until = _EPOCH + timedelta(last - back * step)
        since = until - timedelta(step - 1)
        columns.append({"hit": totals[back]})
        labels.append(str(since if back else until))
        titles.append(f"{since if step == 1 else f'{since} to {until}'}: {wording.counted(totals[back])}")
        queries.append(f"since={since}&until={until}" if totals[back] else "")
    return _chart(columns, labels, titles, queries)


def sparkline(periods: Sequence[Period]) -> str:
    """An SVG path of the hit rate through the periods that had look-ups."""
    points = [
        f"{100 * position / (len(periods) - 1):.1f},{100 * (1 - each.hit_rate):.1f}"
        for position, each in enumerate(periods)
        if each.hit_rate is not None
    ]
    # The last point is repeated so that a single one still draws, as a dot.
    return f"M{' L'.join([*points, points[-1]])}" if points else ""


def _chart(columns: list[dict[str, int]], labels: list[str], titles: list[str], queries: list[str]) -> Chart | None:
    tallest = max(sum(column.values()) for column in columns)
    if not tallest:
        return None
    top, slot, bars = _round_up(tallest), 100 / len(columns), []
    for position, column in enumerate(columns):
        segments, y = [], 100.0
        for kind, value in column.items():
            if value:
                height = max(0.6, 100 * value / top)
                y -= height
                segments.append(Segment(kind, round(y, 2), round(height, 2)))
        x, width = round((position + 0.14) * slot, 2), round(0.72 * slot, 2)
        bars.append(Bar(x, width, titles[position], segments, queries[position]))
    ticks = [wording.compact(top), wording.compact(top // 2), "0"]
    return Chart(bars, ticks, [labels[0], labels[len(labels) // 2], labels[-1]])


def _round_up(value: int) -> int:
    """An even, round number, so that the middle of the axis is whole too."""
    power = 10 ** max(0, len(str(value)) - 2)
    return next(int(step * power) for step in (2, 4, 6, 8, 10, 20, 30, 40, 60, 80, 100) if step * power >= value)
