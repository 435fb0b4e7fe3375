"""An audit of the whole cache, and the refusal of each flawed sample under a memory cap."""

import shutil

from benchmarks.measure import Figure, command
from tests.support import samples
from tests.support.programs import resource_limit


def whole(bench, size):
    baseline = bench.read_rate()
    taken, memory = command("audit", bench.root, "--json", home=bench.scratch / "unused", statuses=(0, 1))
    yield Figure(f"Audit{size}", bench.entries / taken, "/s", baseline, "read and gunzip", at_least=0.15)
    yield Figure(f"Audit{size}, memory", memory, "MB", at_most=250)


def measure(bench):
    yield from whole(bench, "")
    home = bench.scratch / "unused"
    slowest, capped = 0, resource_limit("RLIMIT_AS", 2**30)
    for number, path in enumerate(sorted((samples.DATA / "harnessr" / "suspect").glob("*/*.rds"))):
        alone = bench.scratch / f"suspect-{number}" / path.parent.name
        alone.mkdir(parents=True)
        shutil.copy(path, alone)
        slowest = max(slowest, command("audit", alone.parent, home=home, statuses=(0, 1, 2), preexec_fn=capped)[0])
    yield Figure("Slowest flawed sample, under 1 GiB", 1000 * slowest, "ms", at_most=1000)
