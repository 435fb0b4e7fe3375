"""Usage reports: the running totals that programs on a directory leave in `.cacheapp/usage/`."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from cacheapp.core import jsontext, jsontypes
from cacheapp.core.counts import Counts
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MIB
from cacheapp.formats import layout
from cacheapp.stores.medium import Info, Medium
from cacheapp.system import files

REPORTER_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._:+@-]{0,127}"
_REPORT_NAME = re.compile(rf"({REPORTER_PATTERN})\.json").fullmatch
_FOLDER = f"{layout.OWN}/usage"
_CLEARED = f"{layout.OWN}/usage-at-clear.json"


@dataclass(frozen=True, slots=True)
class UsageReport:
    run: str
    totals: Counts
    modified: float


@dataclass(frozen=True, slots=True)
class Clear:
    """When the cache was last cleared, and what each run had counted by then."""

    time: float
    runs: dict[str, Counts]


class UsageReports:
    def __init__(self, medium: Medium) -> None:
        self._medium = medium

    def write(self, run: str, totals: Counts) -> None:
        """Save one run's totals, except in a frozen or absent directory. Raises `OSError` or `Unavailable`."""
        if not self._medium.info(layout.CHECKSUMS):
            self._write(f"{_FOLDER}/{run}.json", jsontypes.dump(totals))

    def change_stamp(self) -> object:
        """A cheap value that changes when a report is written. In a bucket there is none."""
        return self._medium.is_on_disk and files.stamp_of(f"{self._medium.root}/{_FOLDER}")

    def read(self, seen: dict[str, int] | None = None) -> list[UsageReport]:
        """The reports that have changed since `seen`, which is brought up to date. Bad ones are passed over."""
        reports = []
        seen = {} if seen is None else seen
        for run, found in self._listed():
            if seen.get(run) != found.stamp:
                seen[run] = found.stamp
                with suppress(Unusable, BadInput):
                    totals = jsontypes.load(
                        Counts, jsontext.parse(self._medium.read(f"{_FOLDER}/{run}.json", MIB) or b"")
                    )
                    reports.append(UsageReport(run, totals, found.modified))
        return reports

    def totals(self) -> Counts:
        """What the reports add up to since the last clear."""
        totals, cleared = Counts(), self.last_clear().runs
        for report in self.read():
            totals.add(report.totals.since(cleared.get(report.run, Counts())))
        return totals

    def drop_old(self, counted: Mapping[str, int], keep: int) -> list[str]:
        """Delete all but the newest `keep`, unless one has changed since it was counted. Returns the runs that went."""
        reports = sorted(self._listed(), key=lambda report: report[1].modified, reverse=True)
        old = [run for run, found in reports[keep:] if counted.get(run) == found.stamp and not found.is_folder]
        self._medium.delete([f"{run}.json" for run in old], _FOLDER)
        return old

    def note_cleared(self) -> None:
        """Note the time and what the reports say now, so that whoever reads them later counts from this clear."""
        self._write(
            _CLEARED, {"time": time.time(), "runs": {each.run: jsontypes.dump(each.totals) for each in self.read()}}
        )

    def last_clear(self) -> Clear:
        with suppress(Unusable, BadInput):
            marked = Node(jsontext.parse(self._medium.read(_CLEARED) or b"{}"))
            if isinstance(when := marked["time"].value, float) and when < time.time():
                return Clear(
                    when, {run: jsontypes.load(Counts, totals) for run, totals in marked["runs"].mapping.items()}
                )
        return Clear(0, {})

    def _listed(self) -> list[tuple[str, Info]]:
        found = self._medium.files(_FOLDER).items()
        return [(match[1], info) for name, info in found if (match := _REPORT_NAME(name))]

    def _write(self, path: str, value: object) -> None:
        if self._medium.exists():
            with self._medium.staged(path, [json.dumps(value).encode()], sync=False) as staged:
                staged.replace()
