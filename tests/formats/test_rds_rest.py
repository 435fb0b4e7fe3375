"""Bytes after the end of an entry, which R never reads and which still travel with the file."""

import gzip

import pytest

from cacheapp.formats import harnessr
from tests.support import peers
from tests.support.samples import SECRET, key, path_of, plant, plant_bytes

EXTRA = SECRET.encode()


@pytest.mark.parametrize(
    "extend",
    [
        lambda data: data + EXTRA,
        lambda data: data + gzip.compress(EXTRA),
        lambda data: gzip.compress(gzip.decompress(data) + EXTRA),
        lambda data: gzip.decompress(data) + EXTRA,
    ],
)
def test_they_are_a_problem_and_are_searched_for_secrets(tmp_path, extend):
    data = path_of(tmp_path, plant(tmp_path, key(1), "Seven.")).read_bytes()
    assert not harnessr.decode(key(1), data + bytes(9)).problems
    reading = harnessr.decode(key(1), extend(data))
    ((code, message),) = reading.problems
    assert (reading.entry.reply.text, code, f"for {len(EXTRA)} B" in message) == ("Seven.", "unreadable", True)
    plant_bytes(tmp_path, key(1), extend(data))
    assert len(peers.messages(tmp_path, "secret")) == 1
