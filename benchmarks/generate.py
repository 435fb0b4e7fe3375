"""Makes a harnessr cache of any size: `python -m benchmarks.generate DIR ENTRIES`."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from cacheapp.core.reply import Entry, Reply, Usage
from cacheapp.formats import harnessr, layout
from cacheapp.server.demo import texts

MODELS = ("gpt-4o-mini", "gpt-5", "claude-sonnet-4-5", "gemini-2.5-flash")
REPLY_CHARACTERS = 1600
BATCH = 2_000


def entry(number):
    """The same entry for the same number."""
    random, text = Random(number), f"Document d{number}."
    while len(text) < REPLY_CHARACTERS:
        text += "\n\n" + random.choice(texts.REPORTS)(random)[1]
    text = text[:REPLY_CHARACTERS]
    usage = Usage(random.randint(200, 8000), len(text) // 4, None, None, "reported")
    reply = Reply(text, random.choice(MODELS), "stop", usage, status=200)
    return Entry(f"{random.getrandbits(256):064x}", reply, created=1_760_000_000 + random.uniform(0, 90 * 86400))


def generate(root, entries):
    for shard in range(256):
        Path(root, f"{shard:02x}").mkdir(parents=True, exist_ok=True)
    batches = [range(start, min(start + BATCH, entries)) for start in range(0, entries, BATCH)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write, str(root)), batches))


def _write(root, numbers):
    """The real encoder, without the store's fsync."""
    for each in map(entry, numbers):
        Path(layout.entry_path(root, each.key)).write_bytes(harnessr.encode(each))


if __name__ == "__main__":
    generate(sys.argv[1], int(sys.argv[2]))
