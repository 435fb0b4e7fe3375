"""Hits and durable writes over REST, and memory under requests that never repeat."""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks import load
from benchmarks.generate import entry
from benchmarks.measure import Figure, seconds
from benchmarks.serving import settled
from cacheapp.core import wire
from cacheapp.formats import harnessr, layout
from tests.support.samples import ROOT
from tests.support.server import Server

KEYS, DISTINCT = 5_000, 200_000


def measure(bench):
    root, scratch = replace(bench, entries=KEYS).root, bench.scratch
    keys = [entry(number).key for number in range(KEYS)]
    files = [(f"/{layout.relative_path(key)}", None) for key in keys]
    with bare_server(root) as url:
        bare = load.rate(url, files, scratch)
    nginx = _nginx(root, files, scratch)

    server = Server(scratch / "home-rest", root, preexec_fn=load.on_server_core)
    try:
        api = server.api(token := server.token())
        settled(api, root.name, KEYS)
        headers = {"Authorization": f"Bearer {token}"}
        ours = load.rate(
            server.url, [(f"/api/v1/caches/{root.name}/entries/{key}", None) for key in keys], scratch, headers
        )
        if api.get(f"/caches/{root.name}").json()["hits"] < ours * load.SECONDS:
            sys.exit("The hits were not counted.")
        yield Figure("REST hits, the same keys again", ours, "/s", bare, "bare WSGI")
        yield Figure("REST hits, the same keys again, beside nginx", ours, "/s", nginx, "static files")
        yield _level_memory(server, root.name, token, scratch)
    finally:
        server.stop()
    yield replace(_writes(scratch / "one", 1), work="Durable PUTs, one worker", at_least=0.25)
    yield replace(_writes(scratch / "two", 2), work="Durable PUTs, two workers", at_least=0.15)


def bare_server(root):
    port = load.free_port()
    command = [sys.executable, "-m", "granian", "--interface=wsgi", "--blocking-threads=1", f"--port={port}"]
    options = {"cwd": ROOT, "env": os.environ | {"BARE_ROOT": str(root)}}
    return load.running([*command, "benchmarks.bare:application"], port, **options)


def _nginx(root, files, scratch):
    port = load.free_port()
    temporary = "".join(f"{kind}_temp_path {scratch};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (scratch / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {scratch}/nginx.pid; events {{}} "
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
    )
    with load.running([load.need("nginx"), "-e", "stderr", "-c", scratch / "nginx.conf"], port) as url:
        return load.rate(url, files, scratch)


def _new_keys(method, name, token, body="nil"):
    """Lua for requests whose keys are all different, and spread over the shards."""
    return (
        f'local turn, headers = 0, {{Authorization = "Bearer {token}"}}\nfunction request() turn = turn + 1\n'
        f'local key = string.format("%02x%030x{os.urandom(16).hex()}", turn % 256, turn)\n'
        f'return wrk.format("{method}", "/api/v1/caches/{name}/entries/" .. key, headers, {body}) end'
    )


def _level_memory(server, name, token, scratch):
    before, made = load.memory(server), 0
    while made < DISTINCT:
        made += load.wrk(server.url, _new_keys("GET", name, token), scratch, all_succeed=False)[0]
    return Figure(
        f"Memory after {DISTINCT:,} distinct look-ups", load.memory(server), "MB", before, "before", at_most=1.1
    )


def _writes(scratch, workers):
    """The server has every core here, as the baseline's threads do."""
    sample = entry(0)
    body = json.dumps(wire.to_json(sample))
    (scratch / "written").mkdir(parents=True)
    server = Server(scratch / "home-writes", scratch / "written", "--workers", workers)
    try:
        token, ours, bare = server.token("write"), [], []
        for run in range(load.RUNS):
            time.sleep(3)  # For the index to catch up, so that it does not slow the baseline.
            bare.append(_bare_writes(scratch / f"bare-{run}", harnessr.encode(sample)))
            ours.append(
                load.wrk(server.url, _new_keys("PUT", "written", token, f"[==[{body}]==]"), scratch, seconds=8)[1]
            )
    finally:
        server.stop()
    return Figure("Durable PUTs", statistics.median(ours), "/s", statistics.median(bare), "write, fsync, link")


def _bare_writes(root, data, count=16_000):
    def write(number):
        folder = f"{root}/{layout.SHARDS[number % 256]}"
        with open(f"{folder}/{number}.tmp", "xb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
        os.link(file.name, f"{folder}/{number}")
        os.unlink(file.name)
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    for shard in layout.SHARDS:
        (root / shard).mkdir(parents=True)
    with ThreadPoolExecutor(16) as pool:
        return count / seconds(
            lambda: list(pool.map(lambda first: list(map(write, range(first, count, 16))), range(16)))
        )
