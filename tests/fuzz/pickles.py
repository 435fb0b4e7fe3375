"""Fuzzes the pickle reader, each pickled format, and the rules that run on what they read.

    python tests/fuzz/pickles.py CORPUS_DIR -max_total_time=600 -timeout=10 -rss_limit_mb=1024

Any exception is a fault. Put the input that atheris saves into tests/formats/test_pickles.py.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cacheapp", "pickletools"]):
    from cacheapp.audit import inspection
    from cacheapp.core import jsontext, wire
    from cacheapp.formats.interface import EntryBytes
    from cacheapp.stores.opener import open_source

FORMATS = ("dspy", "litellm", "ag2", "inspect")


def try_one(data):
    """The first byte chooses the format. AG2 gets the pickle as its key too."""
    format, pickled = FORMATS[data[0] % 4 if data else 0], data[1:]
    columns = (pickled, 0, 4) if format == "ag2" else (b"key", 1, 4)
    found = inspection.inspect(EntryBytes(format, "0" * 64, "file", 0, len(pickled), pickled, columns=columns))
    jsontext.dump([found.problems, found.entry and wire.to_json(found.entry)])


def seed(corpus):
    corpus.mkdir(exist_ok=True)
    for store in open_source(Path(__file__).resolve().parents[1] / "data/peers").caches:
        with store.reader() as reader:
            for record in reader.read_all() if store.format.name in FORMATS else ():
                (corpus / f"{store.format.name}-{record.key}").write_bytes(
                    bytes([FORMATS.index(store.format.name)]) + record.data[:8192]
                )


if __name__ == "__main__":
    seed(Path(sys.argv[1]))
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
