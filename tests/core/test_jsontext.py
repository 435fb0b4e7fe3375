import pytest

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_the_same_however_windows_saved_them(encoding):
    assert jsontext.parse('{"a": "é"}\r\n'.encode(encoding)) == {"a": "é"}


@pytest.mark.parametrize("text", ["", "NaN", "[Infinity]", "1e999", "{'a': 1}", "[1] x", b'"\xff"', "9" * 5000])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(BadInput, match="not valid JSON"):
        jsontext.parse(text)


def test_nesting_stops_at_64_levels_and_brackets_in_strings_do_not_count():
    assert jsontext.parses("[" * 64 + '"' + "[" * 99 + '"' + "]" * 64)
    with pytest.raises(BadInput, match="64 levels"):
        jsontext.parse("[" * 65 + "]" * 65)


def test_too_many_values_are_refused():
    with pytest.raises(BadInput, match="16,000,000 values"):
        jsontext.parse("[" + "[]," * 3_200_001 + "0]")
