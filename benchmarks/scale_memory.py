"""Ten times the entries: the memory of the commands that go through all of them, and the refusal of a larger zip."""

import shutil

from benchmarks.measure import Figure, command
from cacheapp.core.limits import MAX_ARCHIVE_FILES
from cacheapp.formats import layout
from cacheapp.transfer.zipstream import ZipStream


def measure(bench):
    large, home = bench.tenfold(), bench.scratch / "unused"
    archive, copy = bench.scratch / "large.zip", bench.scratch / "large-copy"

    def memory(work, *arguments, statuses=(0,)):
        peak = command(*arguments, home=home, statuses=statuses)[1]
        return Figure(f"{work} at {large.entries:,}, memory", peak, "MB", at_most=250)

    yield memory("Export as zip", "export", large.root, "-o", archive)
    yield memory("Audit of a zip", "audit", archive, statuses=(0, 1))
    yield memory("Import", "import", archive, copy)
    archive.unlink()
    # Frozen with an empty list, it has a finding on every entry.
    (copy / layout.CHECKSUMS).touch()
    yield memory("Audit with a finding on each entry", "audit", copy, "--json", statuses=(1, 2))
    (copy / layout.CHECKSUMS).unlink()
    yield memory("Prune of every entry", "prune", copy, "--older-than", "1d")
    shutil.rmtree(copy)
    yield memory("Export as jsonl", "export", large.root, "--format", "jsonl")

    count, stream = MAX_ARCHIVE_FILES + 100_000, ZipStream()
    with archive.open("wb") as file:
        for number in range(count):
            file.writelines(stream.add(f"{number % 256:02x}/{number}", [], compress=False))
        file.writelines(stream.finish())
    stream.close()
    taken, peak = command("audit", archive, home=home, statuses=(2,))
    yield Figure(f"Refusal of a zip of {count:,} files", 1000 * taken, "ms", at_most=1000)
    yield Figure(f"Refusal of a zip of {count:,} files, memory", peak, "MB", at_most=250)
