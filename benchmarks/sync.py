"""Push and pull over a link with 50 ms of latency, beside one request for each entry."""

import os
import shutil

import httpx

from benchmarks.generate import entry
from benchmarks.measure import Figure, command, seconds
from cacheapp.core import wire
from cacheapp.stores.opener import open_store
from tests.support.link import Link
from tests.support.server import Server

SAMPLE = 100


def measure(bench):
    root, server = bench.root, Server(bench.scratch / "home-team")
    copy, home, token = bench.scratch / "pulled", bench.scratch / "home-sync", server.token()
    os.environ["CACHEAPP_TOKEN"] = token
    try:
        with Link(server.url, latency=0.05) as link:
            for name in ("team", "single"):
                server.api(token).post("/caches", json={"name": name})
            singly = _one_request_each(f"{link.url}/api/v1/caches/single/entries", token)
            times = {}
            for verb, arguments in (("push", (root, f"{link.url}/team")), ("pull", (f"{link.url}/team", copy))):
                times[verb], memory = command(verb, *arguments, home=home)
                rate = bench.entries / times[verb]
                yield Figure(verb.capitalize(), rate, "/s", singly[verb], "a request for each", at_least=20)
                yield Figure(f"{verb.capitalize()}, memory", memory, "MB", at_most=250)
            assert open_store(copy).reader().count() == bench.entries
            again, _ = command("push", root, f"{link.url}/team", home=home)
            yield Figure("Push with nothing new", 1000 * again, "ms", 1000 * times["push"], "first push", at_most=0.1)
    finally:
        del os.environ["CACHEAPP_TOKEN"]
        server.stop()
        shutil.rmtree(copy, ignore_errors=True)


def _one_request_each(url, token):
    entries = list(map(entry, range(SAMPLE)))
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}) as client:
        push = seconds(lambda: [client.put(each.key, json=wire.to_json(each)).raise_for_status() for each in entries])
        pull = seconds(lambda: [client.get(each.key).raise_for_status() for each in entries])
    return {"push": SAMPLE / push, "pull": SAMPLE / pull}
