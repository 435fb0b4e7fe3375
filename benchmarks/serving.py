"""The first index, a rescan, and every page of a cache."""

import html
import re
import sys

from benchmarks.generate import MODELS, entry
from benchmarks.measure import Figure, command, median_seconds
from tests.support.programs import eventually
from tests.support.server import Server


def measure(bench):
    home = bench.scratch / "home"
    command("add", bench.root, "--name", "big", home=home)
    baseline = bench.read_rate()
    first, memory = command("index", home=home)
    yield Figure("First index", bench.entries / first, "/s", baseline, "read and gunzip", at_least=0.10)
    yield Figure("First index, memory", memory, "MB", at_most=250)
    yield Figure("Rescan with no change", 1000 * command("index", home=home)[0], "ms", 1000 * first, "first index")

    server = Server(home)
    try:
        yield from _pages(server, bench.entries)
    finally:
        server.stop()


def _pages(server, entries):
    api = server.api()
    described = eventually(lambda: _when_idle(api), seconds=600)
    if described["entries"] != entries:
        sys.exit(f"The index holds {described['entries']} entries, not {entries}.")
    browser, listing, key = server.session(), "/caches/big/entries", entry(entries // 2).key
    deep = listing
    for _ in range(20):
        deep = listing + "?" + html.unescape(re.search(r'\?([^"]*after=[^"]*)"', browser.get(deep).text)[1])
    pages = {
        "Overview": "/",
        "Cache": "/caches/big",
        "Entries": listing,
        "Entries, page 21": deep,
        "Entries, one model by size": f"{listing}?model={MODELS[1]}&sort=size",
        "Search, a common word": f"{listing}?q=the",
        "Search, a rare word": f"{listing}?q=d{entries // 2}",
        "Search, two words and a model": f"{listing}?q=revenue+risk&model={MODELS[1]}",
        "Search, a key prefix": f"{listing}?q={key[:6]}",
        "Entry": f"{listing}/{key}",
    }
    for name, url in pages.items():
        taken = median_seconds(lambda url=url: browser.get(url).raise_for_status(), 9)
        yield Figure(f"Page: {name}", 1000 * taken, "ms", at_most=100)


def _when_idle(api):
    """The server audits a new cache, on every core."""
    described = api.get("/caches/big").json()
    return described if described["verdict"] else None
