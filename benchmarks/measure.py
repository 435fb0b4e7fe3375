"""What the benchmarks share: clocks, the read-and-gunzip baseline, and a figure with its target."""

import os
import statistics
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from cacheapp.stores import layout
from cacheapp.stores.readers import open_reader

CACHEAPP = [sys.executable, "-m", "cacheapp"]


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

    @property
    def score(self):
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self):
        return (self.at_least or 0) <= self.score <= (self.at_most or float("inf"))

    def row(self):
        baseline = "" if self.baseline is None else f"{self.baseline:,.0f} {self.unit} ({self.baseline_name})"
        ratio = "" if self.baseline is None else f"{self.score:.2f}"
        unit = f" {self.unit}" if self.baseline is None else ""
        target = f"≥ {self.at_least:.2f}" if self.at_least else f"≤ {self.at_most:g}{unit}" if self.at_most else ""
        cells = (self.work, f"{self.value:,.0f} {self.unit}", baseline, ratio, target + ("" if self.met else " MISSED"))
        return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Bench:
    """A generated cache, and a scratch folder beside it."""

    root: Path
    entries: int
    scratch: Path

    def read_rate(self):
        """Files read and gunzipped per second, on one core. Taken anew beside each figure."""
        return read_rate([layout.entry_path(str(self.root), key) for key in open_reader(str(self.root)).all_keys()])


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
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [*CACHEAPP, *map(str, arguments)], env=os.environ | {"CACHEAPP_HOME": str(home)}, **quiet, **options
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        raise SystemExit(f"cacheapp {arguments[0]} ended with status {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
