"""Whatever the bytes, the reader gives a value or `Unusable`, and never takes a danger for mere damage."""

import bz2
import gzip
import lzma
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheapp.audit import rules
from cacheapp.audit.findings import KINDS
from cacheapp.core.errors import Unusable
from cacheapp.formats import harnessr
from cacheapp.formats.rds import reader, values, writer
from cacheapp.formats.rds.values import Vector
from tests.support import samples
from tests.support.samples import rds

PACKED = [path.read_bytes() for path in sorted((samples.DATA / "harnessr/clean").rglob("*.rds"))]
UNPACKED = [gzip.decompress(data) for data in PACKED if data.startswith(b"\x1f\x8b")]
FUNCTION = rds(19, 2, 3, 254, 254, 254, 254)


def symbol(name):
    return (1, 0x40009, len(name), name.encode())


def altrep(name, package, *state):
    return (238, 2, *symbol(name), 2, *symbol(package), 2, 13, 1, 13, 254, *state, 254)


def doubles(*numbers):
    return (14, len(numbers), struct.pack(f">{len(numbers)}d", *numbers))


def wrong_checksum(data):
    return data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]


HOSTILE = {
    "code behind a wrong checksum": (wrong_checksum(gzip.compress(FUNCTION)), "code"),
    "code in a stream with no end": (gzip.compress(FUNCTION)[:-8], "code"),
    "code in a second gzip stream": (gzip.compress(FUNCTION[:20]) + gzip.compress(FUNCTION[20:]), "code"),
    "code under a header that R tolerates": (b"X?" + FUNCTION[2:], "code"),
    "code as a string": (rds(16, 1, 5, 254, 254), "code"),
    "code in a string's attributes": (rds(16, 1, 0x209, 1, b"a", 0x402, *symbol("a"), 5, 254), "code"),
    "another package's ALTREP": (rds(*altrep("compact_intseq", "arrow", *doubles(1, 1, 1))), "code"),
    "an ALTREP length of NaN": (rds(*altrep("compact_intseq", "base", *doubles(float("nan"), 1, 1))), "code"),
    "an ALTREP of 10^15 items": (rds(*altrep("compact_realseq", "base", *doubles(1e15, 1, 1))), "too-large"),
    "wrappers without end": (rds(*altrep("wrap_real", "base", 2)[:-1] * 500), "too-large"),
    "attributes without end": (rds(0x20D, 0, *(0x402, *symbol("a"), 0x20D, 0) * 500), "too-large"),
    "attributes of names without end": (rds(0x20D, 0, *(0x402, 1, 0x209, 1, b"a") * 500), "too-large"),
    "a 64-bit length": (rds(14, -1, 1, 0), "too-large"),
    "a string of 2 GB": (rds(16, 1, 9, 2**31 - 1), "too-large"),
    "raw bytes of 2 GB": (rds(24, 2**31 - 1), "too-large"),
    "a gzip bomb": (gzip.compress(bytes(161 << 20), 1), "too-large"),
    "endless empty streams": (bz2.compress(b"") * 5000, "too-large"),
    "damage far in": (wrong_checksum(gzip.compress(rds(24, 1 << 20, bytes(1 << 20)))), "uninspectable"),
    "zstd": (b"\x28\xb5\x2f\xfd" + bytes(9), "uninspectable"),
    "lzma": (lzma.compress(FUNCTION, lzma.FORMAT_ALONE), "uninspectable"),
    "native binary": (gzip.compress(b"B\n\3\0\0\0"), "uninspectable"),
    "text serialisation after a newline": (b"\nA\n3\n", "uninspectable"),
    "a web server's error page": (b"Bad Gateway", "unreadable"),
    "a wrong checksum alone": (wrong_checksum(gzip.compress(UNPACKED[0])), "unreadable"),
    "a reference to nothing": (rds(0x20D, 0, 0x402, 0x5FF), "unreadable"),
    "a negative length": (rds(13, -7), "unreadable"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_file(name):
    data, code = HOSTILE[name]
    with pytest.raises(Unusable) as raised:
        reader.read(data)
    assert raised.value.code == code


@pytest.mark.slow
@settings(max_examples=1500)
@given(
    st.sampled_from(PACKED + UNPACKED),
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=4),
)
def test_mangled_bytes_give_findings_and_never_a_crash(data, edits):
    for position, removed, inserted in edits:
        data = data[:position] + inserted + data[position + removed :]
    try:
        codes = [code for code, _ in rules.check_reading(harnessr.decode("0" * 64, data))]
    except Unusable as error:
        codes = [error.code]
    assert codes
    assert set(codes) <= set(KINDS)


def vectors(kind, items, attributes):
    return st.builds(Vector, st.just(kind), st.lists(items, max_size=3).map(tuple), attributes)


def plain_values(attributes):
    text = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=5)
    return st.one_of(
        st.none(),
        vectors(values.LOGICAL, st.none() | st.booleans(), attributes),
        vectors(values.INTEGER, st.none() | st.integers(-(2**31) + 1, 2**31 - 1), attributes),
        vectors(values.DOUBLE, st.floats(allow_nan=False), attributes),
        vectors(values.COMPLEX, st.complex_numbers(allow_nan=False), attributes),
        vectors(values.CHARACTER, st.none() | text, attributes),
        st.builds(Vector, st.just(values.RAW), st.binary(max_size=5), attributes),
    )


ATTRIBUTES = st.dictionaries(st.sampled_from(["names", "class", "é"]), plain_values(st.just({})), max_size=2)


@given(st.recursive(plain_values(ATTRIBUTES), lambda inner: vectors(values.LIST, inner, ATTRIBUTES), max_leaves=8))
def test_any_plain_value_survives_a_round_trip_also_when_its_attributes_are_recognised(value):
    data = writer.write(value)
    assert reader.read(data) == value
    assert reader.read(data) == value


def test_a_recognised_block_of_attributes_is_not_reused_under_other_symbols():
    block = (0x20D, 0, 0x402, 0x1FF, 13, 12, bytes(48), 254)
    first, second = (reader.read(rds(19, 2, 0x20D, 0, 0x402, *symbol(name), 254, 254, *block)) for name in "ab")
    assert (list(first.items[1].attributes), list(second.items[1].attributes)) == (["a"], ["b"])
