"""This checkout beside the release, on the work of a rerun: one worker, a warm page cache, and each key asked once."""

import base64
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import load, rest, serving, why
from benchmarks.generate import entry
from benchmarks.measure import Figure
from cacheapp.core import wire
from cacheapp.formats import layout
from tests.support import replies
from tests.support.samples import ROOT
from tests.support.server import Server

RELEASE = "02c9630"
KEYS, REQUESTS, STREAMS, PUTS, INDEXED = 20_000, 8_000, 1_000, 4_000, 30_000
CHUNKS = 320
# Every call is a hit, so nothing is ever sent there.
UPSTREAM = "http://127.0.0.1:9/v1"
PROXY = "/proxy/rerun/openai/chat/completions"
# Each version records its own cache, from lines that hold a request, a content type and a reply.
RECORD = f"""
import cacheapp, httpx, json, sys
provider = httpx.MockTransport(lambda _: httpx.Response(200, headers={{"Content-Type": kind}}, content=reply))
cache = cacheapp.Cache(sys.argv[1], keep_prompts=True)
client = httpx.Client(transport=cacheapp.CacheTransport(cache, transport=provider))
for request, kind, reply in map(json.loads, sys.stdin):
    client.post("{UPSTREAM}/chat/completions", content=request)
"""
WAIT = "import os, sys; print(os.environ['HTTP_PROXY'], flush=True); sys.stdin.read()"


@dataclass(frozen=True)
class Version:
    name: str
    python: str
    folder: Path

    def command(self, *arguments):
        # Without -P, the checkout in the current folder would stand in for the release.
        return [self.python, "-P", "-m", "cacheapp", *map(str, arguments)]

    def recorded(self, name, calls):
        if not (root := self.folder / name).exists():
            lines = "".join(json.dumps(call) + "\n" for call in calls)
            subprocess.run([self.python, "-P", "-c", RECORD, f"{root}.partial"], input=lines, text=True, check=True)
            os.rename(f"{root}.partial", root)
        return root

    def home_with(self, root, *, fresh=False):
        home = self.folder / f"home-{root.name}"
        if fresh:
            shutil.rmtree(home, ignore_errors=True)
        for arguments in (
            () if home.exists() else (["add", root, "--name=rerun"], ["upstream", "add", "openai", UPSTREAM])
        ):
            env = os.environ | {"CACHEAPP_HOME": str(home)}
            subprocess.run(self.command(*arguments), env=env, check=True, capture_output=True)
        return home

    @contextmanager
    def serving(self, home, **options):
        server = Server(home, command=self.command("serve", "--no-browser", "--port=0"), **options)
        try:
            yield server, server.token(name=f"bench-{time.time_ns()}")
        finally:
            server.stop()


def measure(bench):
    versions = Version("this", sys.executable, bench.kept / "this"), _release(bench.kept / "release")
    versions[0].folder.mkdir(exist_ok=True)

    def beside_release(work, rate, target):
        runs = [[rate(version) for version in versions] for _ in range(load.RUNS)]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        return Figure(work, ours, "/s", theirs, RELEASE, at_least=target)

    def hits(root_of, requests):
        return lambda version: _served(version, root_of(version), requests, bench.scratch)

    streams, plain = list(map(_stream, range(STREAMS))), list(map(_plain, range(REQUESTS)))
    streamed, asked = ([("POST", PROXY, call[0]) for call in calls] for calls in (streams, plain))
    gets = [("GET", f"/api/v1/caches/rerun/entries/{entry(number).key}", "") for number in range(KEYS)]
    root, indexed = (replace(bench, entries=count).root for count in (KEYS, INDEXED))

    work = f"Streams of {CHUNKS} chunks"
    yield beside_release(f"{work}, on the proxy", hits(lambda each: each.recorded("streams", streams), streamed), 8)
    yield beside_release(f"{work}, under `run`", lambda each: _under_run(each, streams, bench.scratch), 8)
    yield beside_release("Proxy hits, 4 KB requests", hits(lambda each: each.recorded("plain", plain), asked), 1.5)
    yield (over_rest := beside_release("REST hits", hits(lambda each: root, gets), 1.4))
    files = [("GET", f"/{layout.relative_path(entry(number).key)}", "") for number in range(KEYS)]
    with rest.bare_server(root) as url:
        bare = statistics.median(load.once_each([url], files, bench.scratch) for _ in range(load.RUNS))
    yield Figure("REST hits, beside a server with no features", over_rest.value, "/s", bare, "bare WSGI")
    yield beside_release("Durable PUTs", lambda each: _puts(each, bench.scratch), 1.5)
    yield beside_release("First index, with its audit", lambda each: _first_index(each, indexed), 1.5)


def _release(folder):
    if not (python := folder / "venv/bin/python").exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "-q", "-p", sys.executable, folder / "venv"], check=True)
        source = f"git+{ROOT.as_uri()}@{RELEASE}"
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-q", "-p", python, source], check=True)
    return Version("release", str(python), folder)


def _plain(number):
    return why.request(number).body, replies.JSON, json.dumps(replies.chat(entry(number).reply.text))


def _stream(number):
    text, head = entry(number).reply.text, {"id": f"chatcmpl-{number:029}", "object": "chat.completion.chunk"}
    head |= {"created": 1_760_000_000, "model": "gpt-4o-mini-2024-07-18", "system_fingerprint": "fp_0123456789"}
    deltas = [{"content": text[start : start + 5]} for start in range(0, 5 * CHUNKS, 5)]
    choices = [*({"delta": delta, "finish_reason": None} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    events = [json.dumps(head | {"choices": [{"index": 0, **choice}]}) for choice in choices]
    request = {"model": "gpt-4o-mini", "stream": True, "messages": [{"role": "user", "content": f"Report {number}."}]}
    return json.dumps(request), "text/event-stream", "".join(f"data: {each}\n\n" for each in [*events, "[DONE]"])


def _served(version, root, requests, scratch):
    with version.serving(version.home_with(root), preexec_fn=load.on_server_core) as (server, token):
        serving.settled(api := server.api(token), "rerun", len(requests))
        load.until_quiet(server, 3)
        before = api.get("/caches/rerun").json()["hits"]
        rate = load.once_each([server.url], requests, scratch, {"Authorization": f"Bearer {token}"})
        if api.get("/caches/rerun").json()["hits"] - before < len(requests):
            sys.exit("The hits were not counted.")
    return rate


def _under_run(version, calls, scratch):
    """wrk stands for the program. It sends a few requests twice, which are the same draw."""
    root = shutil.copytree(version.recorded("streams", calls), scratch / f"run-{time.time_ns()}")
    command = version.command("run", "--cache", root, "--one-draw", "--", sys.executable, "-c", WAIT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"CACHEAPP_HOME": str(scratch / "no-home")}
    with subprocess.Popen(command, env=env, text=True, preexec_fn=load.on_server_core, **pipes) as run:
        proxy = urlsplit(run.stdout.readline().strip())
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        requests = [("POST", f"{UPSTREAM}/chat/completions", call[0]) for call in calls]
        time.sleep(2)
        rate = load.once_each(
            [f"http://127.0.0.1:{proxy.port}"],
            requests,
            scratch,
            {"Host": urlsplit(UPSTREAM).netloc, "Proxy-Authorization": f"Basic {login}"},
        )
        if " 0 new replies" not in (summary := run.communicate()[1]):
            sys.exit(f"Not every call was a hit: {summary}")
    return rate


def _puts(version, scratch):
    """The server has every core, and indexes what it stores."""
    (root := scratch / f"written-{time.time_ns()}").mkdir()
    entries = map(entry, range(PUTS))
    requests = [("PUT", f"/api/v1/caches/rerun/entries/{each.key}", json.dumps(wire.to_json(each))) for each in entries]
    with version.serving(home := version.home_with(root)) as (server, token):
        load.until_quiet(server, 1)
        rate = load.once_each([server.url], requests, scratch, {"Authorization": f"Bearer {token}"})
    shutil.rmtree(home)
    return rate


def _first_index(version, root):
    """From the server's first answer until it has a verdict."""
    with version.serving(version.home_with(root, fresh=True)) as (server, token):
        began = time.perf_counter()
        serving.settled(server.api(token), "rerun", INDEXED)
        return INDEXED / (time.perf_counter() - began)
