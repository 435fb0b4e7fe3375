"""The collections that keep millions of things out of memory behave as the plain ones do."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.keyset import KeySet
from cacheapp.system.spool import Spool
from cacheapp.transfer.offers import Skip

KEYS = st.lists(st.text("01f", min_size=2, max_size=4))
JSON = st.recursive(
    st.text('a"\\[],') | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.just("}"), inner)
)


@given(KEYS, KEYS)
def test_a_key_set_is_a_sorted_set(first, more):
    keys = KeySet(first)
    assert [each in keys for each in more] == [each in first for each in more]
    assert len(keys) == len(set(first))
    keys.update(more)
    assert list(keys) == sorted({*first, *more})


def test_a_spool_gives_back_what_moved_to_its_file():
    skips = [Skip(f"line {number}", "invalid", "größer\n") for number in range(4_500)]
    spool = Spool(Skip, skips)
    assert (len(spool), list(spool), list(spool)) == (4_500, skips, skips)


@given(st.lists(JSON, max_size=4), st.integers(1, 5))
def test_an_array_is_split_alike_wherever_its_pieces_end(items, size):
    file = io.StringIO(json.dumps(items, indent=1))
    assert list(map(json.loads, jsontext.array_items(lambda most: file.read(size), 10**6))) == items


@pytest.mark.parametrize("text", ["[1, 2", '["a', "[1] [2]"])
def test_a_broken_array_is_refused(text):
    with pytest.raises(BadInput, match="not valid JSON"):
        list(jsontext.array_items(io.StringIO(text).read, 100))
