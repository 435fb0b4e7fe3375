"""One worker under a crowd: slow calls, large calls, and many caches."""

import base64
import json
import os
import shutil
import socket
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, parse_headers

from benchmarks import load, serving
from benchmarks.generate import generate
from benchmarks.measure import Figure, median_seconds, seconds
from cacheapp.system import supervise
from tests.support import replies
from tests.support.programs import eventually
from tests.support.server import Server


def measure(bench):
    supervise.allow_open_files()
    with _proxy(bench.scratch / "slow") as (server, provider, send):
        waits = _hits_beside(1_000, "Name a prime.", provider, send)
        yield Figure("Hits beside 1,000 slow calls, 99th percentile", waits[98], "ms", at_most=50)
        yield Figure("1,000 slow calls, memory", load.peak_memory(server), "MB", at_most=500)
    with _proxy(bench.scratch / "large") as (server, provider, send):
        _hits_beside(40, base64.b64encode(os.urandom(6_000_000)).decode(), provider, send)
        yield Figure("Forty calls of 8 MB, memory", load.peak_memory(server), "MB", at_most=500)
    for count in (200, 1_000):
        yield from _many_caches(bench.scratch / f"many-{count}", count)


class _SilentProvider:
    """Holds every call until it is told to answer, with no thread for each."""

    def __init__(self):
        self.listener, self.held = socket.create_server(("127.0.0.1", 0), backlog=2048), []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while connection := self.listener.accept()[0]:
                with connection.makefile("rb") as file:
                    file.readline()
                    file.read(int(parse_headers(file)["content-length"]))
                self.held.append(connection)

    def answer(self):
        body = json.dumps(replies.chat("Seven.")).encode()
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        while self.held:
            with self.held.pop() as connection:
                connection.sendall(head % len(body) + body)


@contextmanager
def _proxy(scratch):
    (scratch / "team").mkdir(parents=True)
    provider, server = _SilentProvider(), Server(scratch / "home", scratch / "team", preexec_fn=load.on_server_core)

    def send(text, seed):
        connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        body = json.dumps({"model": "m", "seed": seed, "messages": [{"role": "user", "content": text}]})
        connection.request("POST", "/proxy/team/slow/v1/chat/completions", body, headers)
        return connection

    try:
        headers = {"Cacheapp-Token": server.token("write"), "Content-Type": "application/json"}
        server.cli("upstream", "add", "slow", f"http://127.0.0.1:{provider.listener.getsockname()[1]}")
        yield server, provider, send
    finally:
        provider.listener.close()
        server.stop()


def _hits_beside(count, text, provider, send):
    """The percentiles of a hit's milliseconds while `count` calls start, wait for five seconds, and end."""

    def crowd(calls, pause):
        connections = [send(*each) for each in calls]
        eventually(lambda: len(provider.held) == len(connections), seconds=120)
        time.sleep(pause)
        provider.answer()
        for connection in connections:
            _expect("stored", connection)

    crowd([("Warm.", -1)], 0)
    with ThreadPoolExecutor(1) as pool:
        done, waits = pool.submit(crowd, [(text, seed) for seed in range(count)], 5), []
        while not done.done():
            waits.append(1000 * seconds(lambda: _expect("hit", send("Warm.", -1))))
            time.sleep(0.01)
        done.result()
    return statistics.quantiles(waits, n=100)


def _expect(outcome, connection):
    with closing(connection), connection.getresponse() as response:
        if outcome not in response.headers.get("cache-status", ""):
            sys.exit(f"A call was not {outcome}: {response.status} {response.read(300)}")


def _many_caches(scratch, count):
    generate(scratch / "one", 20)
    for shard in (each for each in (scratch / "one").iterdir() if not any(each.iterdir())):
        shard.rmdir()
    roots = [shutil.copytree(scratch / "one", scratch / f"cache-{number}") for number in range(count)]
    server = Server(scratch / "home", *roots)
    try:
        api, browser = server.api(), server.session()
        for root in roots:
            serving.settled(api, root.name, 20)
        yield serving.idle(server, f" with {count:,} caches", at_most=3 if count == 200 else None)
        yield Figure(f"Overview of {count:,} caches", 1000 * median_seconds(lambda: browser.get("/"), 5), "ms")
        yield Figure(f"Serving {count:,} caches, memory", load.peak_memory(server), "MB", at_most=250)
    finally:
        server.stop()
