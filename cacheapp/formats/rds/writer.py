"""Writes plain data as the gzipped, version 3 RDS that `saveRDS()` writes."""

import struct
import zlib
from functools import lru_cache

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES
from cacheapp.formats.rds.values import (
    ASCII,
    CELL,
    CHARACTER,
    COMPLEX,
    DOUBLE,
    HAS_ATTRIBUTES,
    HAS_TAG,
    IS_OBJECT,
    LIST,
    NA_INTEGER,
    NULL,
    RAW,
    REFERENCE,
    STRING,
    SYMBOL,
    UTF8,
    Value,
)

# Version 3, written by R 4.2.2, readable from R 3.5.0, in a UTF-8 locale.
_HEADER = b"X\n" + struct.pack(">4i", 3, 0x040202, 0x030500, 5) + b"UTF-8"
_word = struct.Struct(">i").pack
_two_words = struct.Struct(">ii").pack


def write(value: Value) -> bytes:
    return zlib.compress(serialise(value), wbits=31)


def serialise(value: Value) -> bytes:
    out = bytearray(_HEADER)
    _value(out, value, {})
    if len(out) > MAX_BYTES:
        raise BadInput(f"The entry is larger than {BYTES_LIMIT}.", "too-large")
    return bytes(out)


def _value(out: bytearray, value: Value, symbols: dict[str, int]) -> None:
    if value is None:
        out += _word(NULL)
        return
    kind, items, attributes = value.kind, value.items, value.attributes
    flags = kind | (HAS_ATTRIBUTES if attributes else 0) | (IS_OBJECT if "class" in attributes else 0)
    out += _two_words(flags, len(items))
    if kind == LIST:
        for item in items:
            _value(out, item, symbols)
    elif kind == CHARACTER:
        out += _string(items[0]) if len(items) == 1 else _strings(*items)
    elif kind == RAW:
        out += bytes(items)
    elif kind == DOUBLE:
        out += struct.pack(f">{len(items)}d", *items)
    elif kind == COMPLEX:
        out += b"".join(struct.pack(">dd", item.real, item.imag) for item in items)
    else:
        out += b"".join(_word(NA_INTEGER if item is None else item) for item in items)
    for name, attribute in attributes.items():
        out += _word(CELL | HAS_TAG)
        if name in symbols:
            out += _word(symbols[name] << 8 | REFERENCE)
        else:
            symbols[name] = len(symbols) + 1
            out += _word(SYMBOL) + _string(name)
        _value(out, attribute, symbols)
    if attributes:
        out += _word(NULL)


@lru_cache(maxsize=64)
def _strings(*texts: str | None) -> bytes:
    """Several strings are a list's names, which are the same in every entry."""
    return b"".join(map(_string, texts))


def _string(text: str | None) -> bytes:
    if text is None:
        return _two_words(STRING, -1)
    if "\0" in text:
        raise BadInput("The text holds a NUL character, which R cannot read.")
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise BadInput("The text holds half of a surrogate pair, which is not Unicode.") from None
    return _two_words(STRING | (ASCII if text.isascii() else UTF8), len(data)) + data
