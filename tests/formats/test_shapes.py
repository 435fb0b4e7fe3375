"""A file that is read by its shape reads exactly as the parser reads it."""

import gzip
import random

import pytest

from cacheapp.core.errors import Unusable
from cacheapp.core.reply import Entry, KeptRequest, Reply, Usage
from cacheapp.formats import harnessr
from cacheapp.formats.rds import shapes
from cacheapp.formats.rds.unpack import unpack
from tests.support import samples
from tests.support.samples import key

REQUEST = KeptRequest("https://llm.example.org/v1/messages", "{}", (("anthropic-version", "1"),), 2, 0.5)
OURS = [
    Entry(key(1), Reply("Zürich, 東京", "m", "stop", Usage(3, 4, 1, 2, "reported")), 1.5, stored_by="ci"),
    Entry(key(1), Reply("Hi.", raw=samples.chat_raw({"content": "Hi."})), request=REQUEST, as_seen=True),
    Entry(key(1), Reply(""), prompt=[{"role": "user", "content": "?"}]),
]


def reading(data):
    try:
        found = harnessr.decode(key(1), data)
    except Unusable as error:
        return error.code, str(error)
    return found.entry, found.claims, found.problems, sorted(filter(None, found.contents))


@pytest.fixture
def files(clean, suspect, monkeypatch):
    monkeypatch.setattr(shapes, "_LEARN_EVERY", 1)
    monkeypatch.setattr(shapes, "_shapes", ())
    from_r = [path.read_bytes() for root in (clean, suspect) for path in sorted(root.glob("??/*.rds"))]
    return [*map(harnessr.encode, OURS), *(data for data in from_r if len(data) < 5_000)]


def test_a_second_file_of_a_shape_needs_no_parser(files, monkeypatch):
    reading(files[0])
    monkeypatch.setattr(shapes, "Parser", None)
    other = Entry(key(1), Reply("Other.", None, "length", Usage(None, 9, 0, 0)), 7.0, stored_by="é")
    assert reading(harnessr.encode(other))[0] == other


def test_files_and_their_mutations_read_the_same_either_way(files):
    pick, matched = random.Random(1), 0
    for data in files:
        shapes._shapes = ()
        reading(data)
        if not (learned := shapes._shapes):
            continue
        variants = [data, data + b"tail", data[:-3], *files[:12]]
        for _ in range(60):
            changed, at = bytearray(unpack(data)[0]), pick.randrange(len(unpack(data)[0]))
            changed[at : at + pick.choice([0, 1, 1, 1, 4])] = pick.choice(
                [b"", b"\0", b"\1", b"\x80", b"\xff" * 4, b"a"]
            )
            matched += bool(learned[0].match(bytes(changed)))
            variants.append(gzip.compress(changed, 1))
        for variant in variants:
            shapes._shapes = learned
            by_shape = reading(variant)
            shapes._shapes = ()
            assert by_shape == reading(variant)
    assert matched > 200
