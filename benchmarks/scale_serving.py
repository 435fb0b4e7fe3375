"""Ten times the entries: pages beside their time in the smaller cache, and the server's memory, idling and start."""

from benchmarks import load, serving
from benchmarks.measure import Figure


def measure(bench):
    large = bench.tenfold()
    size = f" at {large.entries:,}"
    with serving.serving(bench) as server:
        small = serving.pages(server, bench)
    with serving.serving(large) as server:
        for name, taken in serving.pages(server, large).items():
            yield Figure(f"Page{size}: {name}", taken, "ms", small[name], f"at {bench.entries:,}", at_most=3, limit=300)
        yield Figure(f"Serving{size}, memory", load.peak_memory(server), "MB", at_most=250)
        yield serving.idle(server, size)
    yield serving.start(large, size)
