"""The first index, a rescan, starting and idling, and every page of a cache."""

import os
import shutil
import statistics
import sys
import time
from contextlib import contextmanager

import httpx

from benchmarks import load
from benchmarks.generate import MODELS, entry
from benchmarks.measure import CACHEAPP, Figure, command, median_seconds
from tests.support.programs import eventually
from tests.support.server import Server

IDLE_SECONDS = 30


def measure(bench):
    yield from index(bench, "")
    with serving(bench) as server:
        yield from (Figure(f"Page: {name}", taken, "ms", at_most=100) for name, taken in pages(server, bench).items())
        yield idle(server, "")
    yield start(bench, "")


def home_of(bench):
    return bench.kept / f"home-{bench.entries}"


def index(bench, size):
    home = home_of(bench)
    shutil.rmtree(home, ignore_errors=True)
    command("add", bench.root, "--name", "big", home=home)
    baseline = bench.read_rate()
    first, memory = command("index", home=home)
    yield Figure(f"First index{size}", bench.entries / first, "/s", baseline, "read and gunzip", at_least=0.2)
    yield Figure(f"First index{size}, memory", memory, "MB", at_most=250)
    again = command("index", home=home)[0]
    yield Figure(f"Rescan with no change{size}", 1000 * again, "ms", 1000 * first, "first index", at_most=0.1)


@contextmanager
def serving(bench, **options):
    if not home_of(bench).exists():
        list(index(bench, ""))
    server = Server(home_of(bench), **options)
    try:
        settled(server.api(server.token(name=f"bench-{time.time_ns()}")), "big", bench.entries)
        yield server
    finally:
        server.stop()


def settled(api, name, entries):
    """Waits for the server's own audit of a new cache, which takes every core."""
    eventually(lambda: api.get(f"/caches/{name}").json()["verdict"] or time.sleep(0.25), seconds=3600)
    if (held := api.get(f"/caches/{name}").json()["entries"]) != entries:
        sys.exit(f"The index holds {held} entries, not {entries}.")


def pages(server, bench):
    """Milliseconds, by page."""
    browser, listing, middle = server.session(), "/caches/big/entries", entry(bench.entries // 2)
    deep = f"after={middle.created!r}_1"
    urls = {
        "Overview": "/",
        "Cache": "/caches/big",
        "Entries": listing,
        "Entries, far down the list": f"{listing}?{deep}",
        "Entries, one model by size": f"{listing}?model={MODELS[1]}&sort=size",
        "Search, a common word": f"{listing}?q=the",
        "Search, a common word, far down": f"{listing}?q=the&{deep}",
        "Search, an unfinished word": f"{listing}?q=rev",
        "Search, two Japanese characters": f"{listing}?q=売上",
        "Search, a rare word": f"{listing}?q=d{bench.entries // 2}",
        "Search, two words and a model": f"{listing}?q=revenue+risk&model={MODELS[1]}",
        "Search, a key prefix": f"{listing}?q={middle.key[:6]}",
        "Entry": f"{listing}/{middle.key}",
        "Audit": "/caches/big/audit",
    }
    return {
        name: 1000 * median_seconds(lambda u=url: browser.get(u).raise_for_status(), 9) for name, url in urls.items()
    }


def idle(server, size, at_most=2):
    load.until_quiet(server, 5)
    return Figure(f"Idle server{size}, share of a core", load.core_share(server, IDLE_SECONDS), "%", at_most=at_most)


def start(bench, size):
    def once():
        port, began = load.free_port(), time.perf_counter()
        arguments = [*CACHEAPP, "serve", "--no-browser", f"--port={port}"]
        with load.running(arguments, port, env=os.environ | {"CACHEAPP_HOME": str(home_of(bench))}) as url:
            client.get(f"{url}/healthz").raise_for_status()
            return time.perf_counter() - began

    with httpx.Client(headers={"Connection": "close"}) as client:
        return Figure(
            f"Start to first answer{size}", 1000 * statistics.median(once() for _ in range(3)), "ms", at_most=2000
        )
