"""Usage reports: the running totals that programs on a directory leave in `.cacheapp/usage/`."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from cacheapp.core import jsontext
from cacheapp.core.counts import Counts
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MIB
from cacheapp.providers.reading import Node
from cacheapp.stores import layout, media, sums
from cacheapp.stores.media.base import Info, Medium

RUN_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._:+@-]{0,127}"
_REPORT_NAME = re.compile(rf"({RUN_PATTERN})\.json").fullmatch
_FOLDER = f"{layout.OWN}/usage"
_CLEARED = f"{layout.OWN}/usage-at-clear.json"


@dataclass(frozen=True, slots=True)
class Report:
    run: str
    totals: Counts
    modified: float


@dataclass(frozen=True, slots=True)
class Clear:
    """When the cache was last cleared, and what each run had counted by then."""

    time: float
    runs: dict[str, Counts]


def write_report(root: str, run: str, totals: Counts) -> None:
    """Does nothing in a frozen or absent directory. Raises `OSError` or `Unavailable`."""
    if media.at(root).exists() and not sums.is_frozen(root):
        _write(root, f"{_FOLDER}/{run}.json", totals.to_json())


def read_reports(root: str, seen: dict[str, int] | None = None) -> list[Report]:
    """The reports that have changed since `seen`, which is brought up to date. Bad ones are passed over."""
    medium, reports = media.at(root), []
    seen = {} if seen is None else seen
    for run, found in _listed(medium):
        if seen.get(run) != found.stamp:
            seen[run] = found.stamp
            with suppress(Unusable, BadInput):
                totals = Counts.from_json(jsontext.parse(medium.read(f"{_FOLDER}/{run}.json", MIB) or b""))
                reports.append(Report(run, totals, found.modified))
    return reports


def drop_old_reports(root: str, counted: Mapping[str, int], keep: int) -> list[str]:
    """Delete all but the newest `keep`, unless one has changed since it was counted. Returns the runs that went."""
    medium = media.at(root)
    reports = sorted(_listed(medium), key=lambda report: report[1].modified, reverse=True)
    old = [run for run, found in reports[keep:] if counted.get(run) == found.stamp and not found.is_folder]
    medium.delete([f"{run}.json" for run in old], _FOLDER)
    return old


def mark_cleared(root: str) -> None:
    """Note the time and what the reports say now, so that whoever reads them later counts from this clear."""
    if media.at(root).exists():
        runs = {each.run: each.totals.to_json() for each in read_reports(root)}
        _write(root, _CLEARED, {"time": time.time(), "runs": runs})


def last_clear(root: str) -> Clear:
    with suppress(Unusable, BadInput):
        marked = Node(jsontext.parse(media.at(root).read(_CLEARED) or b"{}"))
        if isinstance(when := marked["time"].value, float) and when < time.time():
            return Clear(when, {run: Counts.from_json(totals) for run, totals in marked["runs"].mapping.items()})
    return Clear(0, {})


def _listed(medium: Medium) -> list[tuple[str, Info]]:
    return [(match[1], found) for name, found in medium.files(_FOLDER).items() if (match := _REPORT_NAME(name))]


def _write(root: str, path: str, value: object) -> None:
    with media.at(root).staged(path, [json.dumps(value).encode()], sync=False) as staged:
        staged.replace()
