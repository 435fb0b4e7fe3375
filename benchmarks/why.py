"""Explaining misses among requests of 4 KB that share a system prompt, the page of a long run, and the index's size."""

import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.generate import BATCH, entry
from benchmarks.measure import CACHEAPP, Figure, command, seconds
from cacheapp.core import wire
from cacheapp.core.reply import KeptRequest
from cacheapp.formats import harnessr, layout
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import RunCall, RunHeader, RunRecord
from cacheapp.server.demo import texts
from cacheapp.stores.disk import Disk
from tests.support.programs import run
from tests.support.server import Server

MISSES = 1_000
SYSTEM = " ".join(Random(number).choice(texts.REPORTS)(Random(number))[1] for number in range(40))[:3_800]
CHANGES = {
    "messages[0].content": lambda body: body["messages"][0].update(content=SYSTEM.replace(" the ", " one ", 1)),
    "messages[1].content": lambda body: body["messages"][1].update(
        content=body["messages"][1]["content"] + " Be brief."
    ),
    "temperature": lambda body: body.update(temperature=0.7),
    "model": lambda body: body.update(model="gpt-5"),
}


def request(number, system=SYSTEM, change=None):
    random = Random(number)
    question = f"About filing {number}: {random.choice(texts.REPORTS)(random)[0]}"
    turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"model": "gpt-4o-mini", "temperature": 0, "messages": turns}
    if change:
        CHANGES[change](body)
    return KeptRequest("https://api.openai.com/v1/chat/completions", json.dumps(body))


def measure(bench):
    root, plain = _cache(bench, "asked", SYSTEM), _cache(bench, "asked-plain", "Be exact.")
    sizes = {}
    for each in (plain, root):
        home = bench.scratch / f"home-{each.name}"
        command("add", each, "--name", "asked", home=home)
        command("index", home=home)
        sizes[each] = sum(path.stat().st_size for path in home.glob("cacheapp.sqlite3*")) / 1e6
    yield Figure("Index with a shared system prompt", sizes[root], "MB", sizes[plain], "without it", at_most=2)

    expected = _record_runs(root, bench.entries)
    audit, _ = command("audit", root, home=bench.scratch / "no-home", statuses=(0, 1))
    start = time.perf_counter()
    done = run([*CACHEAPP, "why", root, "misses", "--json"], env={"CACHEAPP_HOME": str(bench.scratch / "no-home")})
    taken = time.perf_counter() - start
    _require_right(json.loads(done.stdout)["explanations"], expected)
    yield Figure("1,000 misses explained from a directory", 1000 * taken, "ms", 1000 * audit, "audit", at_most=2)

    server = Server(home)
    try:
        api, web, times = server.api(), server.session(), []
        web.get("/caches/asked")
        for call, wanted in list(zip(_misses(bench.entries), expected, strict=True))[:40]:
            item = call.to_json() | {"request": wire.request_to_json(call.request)}
            body, start = {"run": RunHeader("now", time.time()).to_json(), "items": [item]}, time.perf_counter()
            answer = api.post("/caches/asked/why", json=body)
            times.append(time.perf_counter() - start)
            _require_right(answer.json()["explanations"], [wanted])
        yield Figure("One explanation on a server, slowest of 40", 1000 * max(times), "ms", at_most=100)
        for name, page in (("first", 1), ("last", bench.entries // 50)):
            taken = seconds(
                lambda page=page: web.get("/caches/asked/runs/long", params={"page": page}).raise_for_status()
            )
            yield Figure(f"Run of {bench.entries:,} calls, {name} page, first ask", 1000 * taken, "ms", at_most=150)
    finally:
        server.stop()


def _require_right(explanations, expected):
    told = [(each["nearest"], [found["path"] for found in each["differences"]]) for each in explanations]
    if wrong := [pair for pair in zip(told, expected, strict=True) if pair[0] != pair[1]]:
        raise SystemExit(f"{len(wrong)} explanations are wrong, such as {wrong[0]}")


def _misses(entries):
    for place, number in enumerate(range(0, entries, entries // MISSES)[:MISSES]):
        changed = request(number, change=list(CHANGES)[place % len(CHANGES)])
        yield RunCall(time.time(), f"{place:064x}", 0, "miss", "offline", request=changed)


def _record_runs(root, entries):
    """Returns each miss's right nearest key and differences."""
    log, now = FileRunLog(Disk(str(root))), time.time()
    Disk(str(root)).delete_folder(layout.RUNS)
    made = [entry(number) for number in range(entries)]
    hits = [
        RunCall(now - 999 + n / 1000, each.key, 0, "hit", model=each.reply.model, usage=each.reply.usage)
        for n, each in enumerate(made)
    ]
    log.finish(RunRecord.of(RunHeader("long", now - 999, "long", ended=now - 9), hits))
    log.append("misses", misses := list(_misses(entries)))
    log.finish(RunRecord.of(RunHeader("misses", now, "misses", ended=now + 1), misses))
    changed = list(CHANGES) * MISSES
    return [(each.key, [path]) for each, path in zip(made[:: entries // MISSES][:MISSES], changed, strict=False)]


def _cache(bench, name, system):
    root = bench.kept / f"{name}-{bench.entries}"
    if not root.exists():
        partial_root = root.with_suffix(".partial")
        for shard in layout.SHARDS:
            (partial_root / shard).mkdir(parents=True, exist_ok=True)
        batches = [range(start, min(start + BATCH, bench.entries)) for start in range(0, bench.entries, BATCH)]
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_write, str(partial_root), system), batches))
        partial_root.rename(root)
        os.sync()
    return root


def _write(root, system, numbers):
    for number in numbers:
        made = replace(entry(number), request=request(number, system))
        Path(layout.entry_path(root, made.key)).write_bytes(harnessr.encode(made))
