"""Recordings as other programs write them again."""

import json

import pytest

from cacheapp.audit import recording
from cacheapp.core.errors import BadInput
from tests.support.samples import RECORDING


def steps(body):
    return recording.parse(json.dumps(body).encode(), "r")


def test_numbers_that_are_written_as_strings_give_the_same_steps():
    text = RECORDING.read_text("utf-8")
    original = steps(json.loads(text))
    assert any(step.key for step in original)
    assert steps(json.loads(text, parse_int=str, parse_float=str)) == original


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("params", "max_output", "16,384"),
        ("params", "max_output", [16384]),
        ("params", "draw_index", 1.5),
        ("params_sent", "temperature", "0,7"),
        ("params_sent", "api", ["responses"]),
        ("tokens", "input", "many"),
    ],
)
def test_a_field_that_cannot_be_read_is_named(group, name, value):
    body = json.loads(RECORDING.read_text("utf-8"))
    body["steps"][0][group][name] = value
    with pytest.raises(BadInput, match=f"Step 1 of the recording r: `{name}` must be"):
        steps(body)
