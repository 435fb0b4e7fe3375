"""Ten times the entries: pages beside their time in the smaller cache, and the memory of each kind of work."""

from dataclasses import replace

from benchmarks import auditing, load, serving
from benchmarks.measure import Figure, command


def measure(bench):
    large = replace(bench, entries=10 * bench.entries)
    size = f" at {large.entries:,}"
    yield from serving.index(large, size)
    yield from auditing.whole(large, size)
    for format in ("jsonl", "zip"):
        memory = command("export", large.root, "--format", format, home=large.scratch / "unused")[1]
        yield Figure(f"Export as {format}{size}, memory", memory, "MB", at_most=250)

    with serving.serving(bench) as server:
        small = serving.pages(server, bench)
    with serving.serving(large) as server:
        for name, taken in serving.pages(server, large).items():
            yield Figure(f"Page{size}: {name}", taken, "ms", small[name], f"at {bench.entries:,}", at_most=3, limit=300)
        yield Figure(f"Serving{size}, memory", load.peak_memory(server), "MB", at_most=250)
        yield serving.idle(server, size)
    yield serving.start(large, size)
