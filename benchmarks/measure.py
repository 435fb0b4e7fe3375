"""What the benchmarks share: clocks, the read-and-gunzip baseline, and a figure with its target."""

import os
import statistics
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.generate import generate
from cacheapp.formats import layout
from cacheapp.stores.opener import open_store

CACHEAPP = [sys.executable, "-m", "cacheapp"]


_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Figure:
    """A target is on the ratio to the baseline, or on the value itself where there is no baseline."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    at_least: float | None = None
    at_most: float | None = None
    limit: float = float("inf")
    """On the value, beside a target on the ratio."""

    @property
    def score(self):
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self):
        return (self.at_least or 0) <= self.score <= (self.at_most or float("inf")) and self.value <= self.limit

    def row(self):
        baseline = "" if self.baseline is None else f"{self.baseline:,.0f} {self.unit} ({self.baseline_name})"
        ratio = "" if self.baseline is None else f"{self.score:.2f}"
        unit = f" {self.unit}" if self.baseline is None else ""
        target = f"≥ {self.at_least:.2f}" if self.at_least else f"≤ {self.at_most:g}{unit}" if self.at_most else ""
        target += f", ≤ {self.limit:g} {self.unit}" if self.limit < float("inf") else ""
        cells = (
            self.work,
            f"{self.value:,.{int(self.unit == '%')}f} {self.unit}",
            baseline,
            ratio,
            target + ("" if self.met else " MISSED"),
        )
        return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Bench:
    """A size of cache, a scratch folder, and a folder for what a later run can use again."""

    entries: int
    scratch: Path
    kept: Path

    @property
    def root(self):
        root = self.kept / f"cache-{self.entries}"
        if not root.exists():
            print(f"Writing {self.entries:,} entries", file=sys.stderr)
            generate(root.with_suffix(".partial"), self.entries)
            root.with_suffix(".partial").rename(root)
            os.sync()
        return root

    def tenfold(self):
        return replace(self, entries=10 * self.entries)

    def read_rate(self):
        """Files read and gunzipped per second, on one core. Taken anew beside each figure."""
        root = str(self.root)
        return read_rate([layout.entry_path(root, key) for key in open_store(root).reader().all_keys()])


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work, runs):
    return statistics.median(seconds(work) for _ in range(runs))


def read_rate(paths):
    def read():
        for path in paths:
            with open(path, "rb") as file:
                zlib.decompress(file.read(), wbits=31)

    return len(paths) / median_seconds(read, 3)


def command(*arguments, home, statuses=(0,), **options):
    """Run `cacheapp`. Returns its seconds, start-up included, and the peak MB of its largest process."""
    # Through a small launcher, because a child's peak starts at that of the process that it was forked from.
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *CACHEAPP, *map(str, arguments)]
    done = subprocess.run(launcher, env=os.environ | {"CACHEAPP_HOME": str(home)}, capture_output=True, **options)
    status, taken, peak = map(float, done.stdout.split())
    if status not in statuses:
        raise SystemExit(f"cacheapp {arguments[0]} ended with status {status:g}: {done.stderr[-500:]}")
    return taken, peak / (1e6 if sys.platform == "darwin" else 1e3)
