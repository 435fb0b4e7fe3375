"""Usage reports: the running totals that programs on a directory leave in `.cacheapp/usage/`."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from cacheapp import files
from cacheapp.core import jsontext
from cacheapp.core.counts import Counts
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MIB
from cacheapp.providers.reading import Node
from cacheapp.stores import layout, sums

RUN_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._:+@-]{0,127}"
_REPORT_NAME = re.compile(rf"({RUN_PATTERN})\.json").fullmatch
_CLEARED = "usage-at-clear.json"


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
    if os.path.isdir(root) and not sums.is_frozen(root):
        _write(os.path.join(files.make_folder(root, layout.OWN, "usage"), f"{run}.json"), totals.to_json())


def read_reports(root: str, seen: dict[str, int] | None = None) -> list[Report]:
    """The reports that have changed since `seen`, which is brought up to date. Bad ones are passed over."""
    seen = {} if seen is None else seen
    if not files.is_folder(os.path.join(root, layout.OWN)):
        return []
    reports = []
    for child in files.children(os.path.join(root, layout.OWN, "usage")):
        match = _REPORT_NAME(child.name)
        found = files.status(child.path)
        if match and found and seen.get(match[1]) != files.stamp(found):
            seen[match[1]] = files.stamp(found)
            with suppress(Unusable, BadInput):
                totals = Counts.from_json(jsontext.parse(files.read(child.path, MIB) or b""))
                reports.append(Report(match[1], totals, found.st_mtime))
    return reports


def mark_cleared(root: str) -> None:
    """Note the time and what the reports say now, so that whoever reads them later counts from this clear."""
    if files.is_folder(os.path.join(root, layout.OWN)):
        runs = {each.run: each.totals.to_json() for each in read_reports(root)}
        _write(os.path.join(root, layout.OWN, _CLEARED), {"time": time.time(), "runs": runs})


def last_clear(root: str) -> Clear:
    with suppress(Unusable, BadInput):
        if files.is_folder(os.path.join(root, layout.OWN)):
            marked = Node(jsontext.parse(files.read(os.path.join(root, layout.OWN, _CLEARED)) or b"{}"))
            if isinstance(when := marked["time"].value, float) and when < time.time():
                return Clear(when, {run: Counts.from_json(totals) for run, totals in marked["runs"].mapping.items()})
    return Clear(0, {})


def _write(target: str, value: object) -> None:
    with files.staged(target, [json.dumps(value).encode()], sync=False) as staged:
        os.replace(staged, target)
