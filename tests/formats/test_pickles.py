import io
import pickle
import sys
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheapp.audit.findings import KINDS
from cacheapp.core.errors import Unusable
from cacheapp.formats import pickles
from tests.support import peers
from tests.support.programs import run
from tests.support.samples import ROOT

EXPECTED = pickles.Expected(packages=("openai.types",))
SCALARS = st.none() | st.booleans() | st.integers(-(2**99), 2**99) | st.text()
SCALARS |= st.floats(allow_nan=False, allow_infinity=False)
PLAIN = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=25)


def refusal(data):
    with pytest.raises(Unusable) as raised:
        pickles.read(data, EXPECTED)
    return raised.value


def imported_by_python(data):
    """What the real unpickler asks for, as far as it gets. It is handed stand-ins."""
    asked = set()

    class RecordWriter(pickle._Unpickler):
        def find_class(self, module, name):
            asked.add(f"{module}.{name}")
            return lambda *arguments: None

    with suppress(Exception):
        RecordWriter(io.BytesIO(data)).load()
    return asked


@given(PLAIN, st.integers(0, 5))
def test_plain_data_reads_as_python_would_load_it(value, protocol):
    assert pickles.read(pickle.dumps(value, protocol), EXPECTED).value == value


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 299), st.binary(max_size=3)), min_size=1, max_size=4))
def test_mangled_bytes_give_data_or_a_finding_and_never_hide_a_global(changes):
    data = bytearray(pickle.dumps([peers.chat("Text."), {1, 2}, (datetime(2026, 1, 1, tzinfo=UTC),)]))
    for position, replacement in changes:
        data[position % len(data) : position % len(data) + 1] = replacement
    try:
        read = pickles.read(bytes(data), EXPECTED)
    except Unusable as error:
        refused_as = error.code
    else:
        refused_as = None
        assert imported_by_python(data) <= read.classes
        assert read.classes <= {"datetime.datetime", "datetime.timezone", "datetime.timedelta"}
    assert refused_as is None or refused_as in KINDS


@pytest.mark.parametrize("protocol", range(6))
def test_any_other_global_is_code_and_is_named(protocol, tmp_path):
    error = refusal(pickle.dumps({"a": [peers.Touch(tmp_path / "ran")]}, protocol))
    assert (error.code, "io.open" in str(error), (tmp_path / "ran").exists()) == ("code", True, False)


@pytest.mark.parametrize(
    "data",
    [
        b"copenai.types.chat\nChoice\n(S'x'\ntR.",
        b"copenai.types.chat\nChoice.__init__.__globals__\n.",
        b"copenai.types.chat\nimport_module\n.",
        b"copenai.typesetter\nChoice\n.",
        b"(S'x'\niopenai.types.chat\nChoice\n.",
        b"copenai.types.chat\nChoice\n}b.",
        b"\x80\x02\x82\x01.",
        b"Pname\n.",
    ],
    ids=["called", "dotted", "function", "lookalike", "inst", "class-changed", "extension", "persistent-id"],
)
def test_an_expected_package_is_no_way_in(data):
    assert refusal(data).code == "code"


def shared_lists():
    value = ["x"]
    for _ in range(40):
        value = [value, value]
    return pickle.dumps(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [shared_lists(), b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x04\x8e" + b"\x7f" * 8, b"]" * 5000 + b"a" * 4999 + b"."],
    ids=["shared-lists", "memo-index", "declared-length", "nesting"],
)
def test_a_small_pickle_cannot_take_much_memory(data):
    assert refusal(data).code == "too-large"


def test_the_lint_rule_refuses_an_import_of_pickle():
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--stdin-filename", "cacheapp/new.py"]
    assert "TID251" in run(command, input="import pickle\n", cwd=ROOT, status=1).stdout
