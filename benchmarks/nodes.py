"""Indexing, hits, writes and pages on PostgreSQL and S3, with one node and two. Run it through `.ci/services`."""

import json
import os
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import load, serving
from benchmarks.generate import entry
from benchmarks.measure import Figure, seconds
from cacheapp.core import wire
from cacheapp.stores import locations
from tests.support import services
from tests.support.programs import CACHEAPP, run
from tests.support.server import Server

ENTRIES, WRITES = 10_000, 2_000


def measure(bench):
    if not (services.POSTGRES and services.S3):
        sys.exit("This part needs PostgreSQL and S3: .ci/services WEED python -m benchmarks nodes")
    os.environ.update(services.AWS)
    bench = replace(bench, entries=ENTRIES)
    baseline = _measure(bench, "", in_bucket=False, nodes=1)
    for place, in_bucket in (("PostgreSQL and a folder", False), ("PostgreSQL and S3", True)):
        for nodes, name in ((1, "one node"), (2, "two nodes")):
            for work, (value, unit) in _measure(bench, services.new_database(), in_bucket, nodes).items():
                yield Figure(f"{place}, {name}: {work}", value, unit, baseline[work][0], "SQLite and a folder")


def _measure(bench, database, in_bucket, nodes):
    scratch, env = bench.scratch / os.urandom(4).hex(), {"CACHEAPP_DATABASE_URL": database}
    root = _in_bucket(bench.root) if in_bucket else shutil.copytree(bench.root, scratch / "cache")
    scratch.mkdir(exist_ok=True)
    options = {"env": env | {"CACHEAPP_HOME": str(scratch / "home-0")}}
    run([*CACHEAPP, "add", root, "--name", "big"], **options)
    # One node indexes a cache, however many there are.
    found = (
        {"first index": (ENTRIES / seconds(lambda: run([*CACHEAPP, "index"], **options)), "/s")} if nodes == 1 else {}
    )
    with ExitStack() as stack:
        servers = [Server(scratch / f"home-{number}", env=env) for number in range(nodes)]
        for server in servers:
            stack.callback(server.stop)
        serving.settled(servers[0].api(token := servers[0].token()), "big", ENTRIES)
        for server in servers:
            load.until_quiet(server)
        pages = serving.pages(servers[-1], bench).values()
        found |= {"median page": (statistics.median(pages), "ms"), "slowest page": (max(pages), "ms")}

        def rate(requests):
            urls = [server.url for server in servers]
            return load.once_each(urls, requests, scratch, {"Authorization": f"Bearer {token}"}), "/s"

        made = [(f"/api/v1/caches/big/entries/{each.key}", each) for each in map(entry, range(ENTRIES + WRITES))]
        found["REST hits"] = rate([("GET", path, "") for path, _ in made[:ENTRIES]])
        found["PUTs"] = rate([("PUT", path, json.dumps(wire.to_json(each))) for path, each in made[ENTRIES:]])
    return found


def _in_bucket(root):
    medium = locations.medium_at(prefix := services.new_prefix())

    def copy(path):
        with medium.staged(path.relative_to(root).as_posix(), [path.read_bytes()]) as staged:
            staged.place()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, root.glob("??/*.rds")))
    return prefix
