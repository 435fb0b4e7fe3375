"""Ten times the entries: the rate and memory of an index and an audit, and the memory of an export."""

from benchmarks import auditing, serving
from benchmarks.measure import Figure, command


def measure(bench):
    large = bench.tenfold()
    size = f" at {large.entries:,}"
    yield from serving.index(large, size)
    yield from auditing.whole(large, size)
    for format in ("jsonl", "zip"):
        memory = command("export", large.root, "--format", format, home=large.scratch / "unused")[1]
        yield Figure(f"Export as {format}{size}, memory", memory, "MB", at_most=250)
