"""The index of a DSPy cache, beside that of a harnessr cache of the same replies."""

import pickle
import sqlite3
import zlib
from contextlib import ExitStack, closing

import diskcache

from benchmarks.generate import entry
from benchmarks.measure import Figure, command
from cacheapp.stores.opener import open_store
from tests.support.samples import DATA

SHARDS = 16


def measure(bench):
    generate(bench.scratch / "dspy", bench.entries)
    taken = {}
    for name, root in (("harnessr", bench.root), ("dspy", bench.scratch / "dspy")):
        home = bench.scratch / f"home-{name}"
        command("add", root, home=home)
        taken[name], memory = command("index", home=home)
    rates = {name: bench.entries / seconds for name, seconds in taken.items()}
    yield Figure("DSPy, first index", rates["dspy"], "/s", rates["harnessr"], "harnessr", at_least=1 / 3)
    yield Figure("DSPy, first index, memory", memory, "MB", at_most=250)
    yield Figure("DSPy, rescan", 1000 * command("index", home=home)[0], "ms", 1000 * taken["dspy"], "first index")


def generate(root, entries):
    """Each value is a chat reply from the DSPy sample, with another text wherever that has its own."""
    with open_store(DATA / "peers/dspy/cache").reader() as reader:
        values = [pickle.loads(record.data) for record in reader.read_all()]
    model = next(value for value in values if "Paris" in str(value) and len(value["responses"]) == 1)
    old = model["responses"][0]["message"]["parts"][0]["text"]

    diskcache.FanoutCache(root, shards=SHARDS).close()
    with ExitStack() as stack:
        shards = [stack.enter_context(closing(sqlite3.connect(path))) for path in sorted(root.glob("*/cache.db"))]
        for each in map(entry, range(entries)):
            shards[zlib.adler32(each.key.encode()) % SHARDS].execute(
                "INSERT INTO Cache (key, raw, store_time, mode, value) VALUES (?, 1, ?, 4, ?)",
                (each.key, each.created, pickle.dumps(_replaced(model, old, each.reply.text), 5)),
            )
        for shard in shards:
            shard.commit()


def _replaced(value, old, new):
    if isinstance(value, dict):
        return {name: _replaced(item, old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return new if value == old else value
