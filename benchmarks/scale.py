"""Ten times the entries: the rate and memory of an index and an audit."""

from benchmarks import auditing, serving


def measure(bench):
    large = bench.tenfold()
    size = f" at {large.entries:,}"
    yield from serving.index(large, size)
    yield from auditing.whole(large, size)
