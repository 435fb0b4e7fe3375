"""REST's one definition both describes a body and checks it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from cacheapp import BadInput
from cacheapp.core import wire
from cacheapp.server.api.schemas import EntryIn
from tests.support.samples import key

VALUES = st.sampled_from([None, True, False, 0, 7, 7.0, 7.5, -1, 2**31, "", "7", "2026-01-01", [], {}])
USAGE = st.dictionaries(st.sampled_from(["input", "output", "provenance", "other"]), VALUES, max_size=2)
RAW = st.dictionaries(st.sampled_from(["api", "body", "content_type"]), st.just("chat") | VALUES)
BODIES = st.dictionaries(st.sampled_from([*EntryIn.model_fields, "other"]), VALUES | USAGE | RAW, max_size=2)


def outcome(read):
    try:
        return read()
    except (BadInput, ValidationError):
        return None


@given(BODIES)
def test_rest_and_json_lines_take_the_same_entries(fields):
    body = {"text": "Seven.", **fields}
    over_rest = outcome(lambda: EntryIn.model_validate(body).to_entry(key(1)))
    assert over_rest == outcome(lambda: wire.from_json(key(1), body))


@pytest.mark.parametrize("query", ["", "?replace=true"], ids=["fast path", "ninja"])
def test_both_paths_check_a_body_alike_however_it_is_framed(empty, query):
    url = empty.entry(key(1)) + query
    refused = empty.api.put(url, content=iter([b'{"text": "x", ', b'"usage": {"input": -1}}']))
    assert (refused.status_code, refused.json()["detail"].startswith("`input`")) == (422, True)
    assert empty.api.put(url, content=iter([b'{"text": ', b'"Seven."}'])).json()["text"] == "Seven."
