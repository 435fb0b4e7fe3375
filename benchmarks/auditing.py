"""An audit of the whole cache, and the refusal of each flawed sample under a memory cap."""

import shutil

from benchmarks.measure import Figure, command
from tests.support import samples
from tests.support.programs import resource_limit


def measure(bench):
    home = bench.scratch / "unused"
    baseline = bench.read_rate()
    taken, memory = command("audit", bench.root, "--json", home=home, statuses=(0, 1))
    yield Figure("Audit", bench.entries / taken, "/s", baseline, "read and gunzip", at_least=0.15)
    yield Figure("Audit, memory", memory, "MB", at_most=250)

    slowest, capped = 0, resource_limit("RLIMIT_AS", 2**30)
    for number, path in enumerate(sorted((samples.DATA / "harnessr" / "suspect").glob("*/*.rds"))):
        alone = bench.scratch / f"suspect-{number}" / path.parent.name
        alone.mkdir(parents=True)
        shutil.copy(path, alone)
        slowest = max(slowest, command("audit", alone.parent, home=home, statuses=(0, 1, 2), preexec_fn=capped)[0])
    yield Figure("Slowest flawed sample, under 1 GiB", 1000 * slowest, "ms", at_most=1000)
