"""Hits through the Python client, and the cost of importing it."""

import statistics
import subprocess
import sys
from itertools import islice

import diskcache

from benchmarks.measure import Figure, median_seconds, read_rate
from cacheapp import Cache
from cacheapp.formats import layout
from cacheapp.stores.opener import open_store

KEYS = 20_000
REPEATED_KEYS = 1_000


def measure(bench):
    root = str(bench.root)
    keys = list(islice(open_store(root).reader().all_keys(), KEYS))
    baseline = read_rate([layout.entry_path(root, key) for key in keys])
    # Offline, a miss raises, so every look-up that is timed is a hit.
    first = median_seconds(lambda: _get_all(Cache(bench.root, offline=True), keys), 3)
    yield Figure("Client, first hit", len(keys) / first, "/s", baseline, "read and gunzip", at_least=0.2)

    cache, keys = Cache(bench.root, offline=True), keys[:REPEATED_KEYS]
    with diskcache.Cache(bench.scratch / "diskcache") as other:
        for key in keys:
            other.set(key, {"text": cache.get(key).text})
        ours, theirs = (len(keys) / median_seconds(lambda c=c: _get_all(c, keys), 15) for c in (cache, other))
    yield Figure("Client, repeated hit", ours, "/s", theirs, "diskcache", at_least=1 / 3)

    ours, theirs = (1000 * statistics.median(_import(name) for _ in range(9)) for name in ("cacheapp", "httpx"))
    yield Figure("import cacheapp", ours, "ms", theirs, "import httpx", at_most=2)


def _get_all(cache, keys):
    for key in keys:
        cache.get(key)


def _import(name):
    timed = f"import time; start = time.perf_counter(); import {name}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", timed], capture_output=True, check=True).stdout)
