"""Hits as a rerun meets them: a server that has just started is asked for each key once."""

import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import httpx

from benchmarks import load, rest, serving, why
from benchmarks.generate import BATCH, entry
from benchmarks.measure import Figure, command
from cacheapp import Cache, CacheTransport
from cacheapp.formats import layout
from tests.support import replies
from tests.support.server import Server

KEYS, REQUESTS = 60_000, 12_000
# The proxy is asked with a token that gets hits only, so nothing is ever sent there.
UPSTREAM = "http://provider.invalid/v1"


def measure(bench):
    root = replace(bench, entries=KEYS).root
    gets = [("GET", f"/api/v1/caches/rerun/entries/{entry(number).key}", "") for number in range(KEYS)]
    yield _beside_bare(f"REST hits, {KEYS:,} keys", bench, root, gets, 0.7)

    posts = [("POST", "/proxy/rerun/openai/chat/completions", why.request(number).body) for number in range(REQUESTS)]
    yield _beside_bare(f"Proxy hits, {REQUESTS:,} requests of 4 KB, prompts kept", bench, _recorded(bench), posts, 0.55)


def _beside_bare(work, bench, root, requests, target):
    home, ours, bare = bench.kept / f"home-{root.name}", [], []
    if not home.exists():
        command("add", root, "--name", "rerun", home=home)
        command("upstream", "add", "openai", UPSTREAM, home=home)
        command("index", home=home)
    files = [("GET", f"/{layout.relative_path(path.stem)}", "") for path in root.glob("??/*.rds")]
    for _ in range(load.RUNS):
        server = Server(home, preexec_fn=load.on_server_core)
        try:
            api = server.api(token := server.token("read", name=f"reader-{server.process.pid}"))
            serving.settled(api, "rerun", len(requests))
            load.until_quiet(server)
            with rest.bare_server(root) as url:
                bare.append(load.once_each([url], files, bench.scratch))
            before = api.get("/caches/rerun").json()["hits"]
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            ours.append(load.once_each([server.url], requests, bench.scratch, headers))
            if api.get("/caches/rerun").json()["hits"] - before < len(requests):
                sys.exit("The hits were not counted.")
        finally:
            server.stop()
    return Figure(work, statistics.median(ours), "/s", statistics.median(bare), "bare WSGI", at_least=target)


def _recorded(bench):
    root = bench.kept / "rerun-requests"
    if not root.exists():
        batches = [range(start, start + BATCH) for start in range(0, REQUESTS, BATCH)]
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_record, root.with_suffix(".partial")), batches))
        root.with_suffix(".partial").rename(root)
    return root


def _record(root, numbers):
    answers = (json.dumps(replies.chat(entry(number).reply.text)) for number in numbers)
    headers = {"Content-Type": replies.JSON}
    provider = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, content=next(answers)))
    with httpx.Client(transport=CacheTransport(Cache(root, keep_prompts=True), transport=provider)) as client:
        for number in numbers:
            client.post(f"{UPSTREAM}/chat/completions", content=why.request(number).body, headers=headers)
