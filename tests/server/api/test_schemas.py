"""One definition describes an entry's JSON and checks it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheapp import BadInput
from cacheapp.core import wire
from tests.support.samples import key

VALUES = st.sampled_from([None, True, False, 0, 7, 7.0, 7.5, -1, 2**31, "", "7", "2026-01-01", [], {}])
USAGE = st.dictionaries(st.sampled_from(["input", "output", "provenance", "other"]), VALUES, max_size=2)
RAW = st.dictionaries(st.sampled_from(["api", "body", "content_type"]), st.just("chat") | VALUES)
BODIES = st.dictionaries(st.sampled_from([*wire.NewEntry.__struct_fields__, "other"]), VALUES | USAGE | RAW, max_size=2)


@given(BODIES)
def test_an_entry_is_refused_or_survives_its_json(fields):
    try:
        entry = wire.from_json(key(1), {"text": "Seven.", **fields})
    except BadInput:
        return
    assert (
        wire.from_json(key(1), wire.to_json(entry)) == wire.from_json(key(1), json.loads(wire.encode(entry))) == entry
    )


@pytest.mark.parametrize("query", ["", "?replace=true"], ids=["fast path", "ninja"])
def test_both_paths_check_a_body_alike_however_it_is_framed(empty, query):
    url = empty.entry(key(1)) + query
    refused = empty.api.put(url, content=iter([b'{"text": "x", ', b'"usage": {"input": -1}}']))
    assert (refused.status_code, refused.json()["detail"].startswith("`usage.input`")) == (422, True)
    assert empty.api.put(url, content=iter([b'{"text": ', b'"Seven."}'])).json()["text"] == "Seven."
