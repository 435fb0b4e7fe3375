"""Fuzzes the RDS reader and the rules that run on what it reads. See docs/architecture.md.

    python tests/fuzz/rds.py CORPUS_DIR -max_total_time=600 -timeout=2 -rss_limit_mb=1024

Anything but `Unusable` is a fault. Put the input that atheris saves into tests/formats/test_hostile.py.
"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cacheapp"]):
    from cacheapp.audit import rules
    from cacheapp.core import jsontext, wire
    from cacheapp.core.errors import Unusable
    from cacheapp.core.reply import Entry, Raw, Reply
    from cacheapp.formats import harnessr
    from cacheapp.formats.rds.unpack import unpack

KEY = "0" * 64


def try_one(data):
    try:
        decoded = harnessr.decode(KEY, data)
    except Unusable:
        return
    rules.check_reading(decoded)
    jsontext.dump(wire.to_json(decoded.entry))


def seed(corpus):
    """The samples as they are and unpacked, since a mutation of compressed bytes rarely reaches the parser."""
    corpus.mkdir(exist_ok=True)
    samples = [path.read_bytes() for path in (Path(__file__).parents[1] / "data/harnessr").rglob("*.rds")]
    body = 'data: {"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    samples.append(harnessr.encode(Entry(KEY, Reply("a", raw=Raw("chat", "text/event-stream", body)), 1.0, ["p"], "t")))
    for number, data in enumerate(samples):
        with suppress(Unusable):
            (corpus / f"{number}-unpacked").write_bytes(unpack(data)[0][:8192])
            (corpus / f"{number}-packed").write_bytes(data)


if __name__ == "__main__":
    seed(Path(sys.argv[1]))
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
