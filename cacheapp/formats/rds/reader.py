"""Reads plain data from an RDS file, and stops at the first thing that is not data.

Where R itself would fail, the file is `unreadable`. Where R would read on and we
cannot, it is `code` or `uninspectable`, so that nothing can hide behind an oddity.
"""

import codecs
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MAX_RDS_DEPTH, MAX_VALUES, VALUES_LIMIT
from cacheapp.formats.rds import altrep
from cacheapp.formats.rds.unpack import unpack
from cacheapp.formats.rds.values import (
    ALTREP,
    ASCII,
    CELL,
    CHARACTER,
    COMPLEX,
    DOUBLE,
    HAS_ATTRIBUTES,
    HAS_TAG,
    INTEGER,
    LATIN1,
    LIST,
    LOGICAL,
    NA_INTEGER,
    NO_ATTRIBUTES,
    NULL,
    RAW,
    REFERENCE,
    S4_BIT,
    STRING,
    SYMBOL,
    UTF8,
    Attributes,
    Value,
    Vector,
)

_word = struct.Struct(">i").unpack_from
_two_words = struct.Struct(">ii").unpack_from

_VECTORS = frozenset({LOGICAL, INTEGER, DOUBLE, COMPLEX, CHARACTER, LIST, RAW})
_NOT_DATA = {
    "a symbol": (SYMBOL, REFERENCE),
    "a pairlist": (CELL, 239),
    "a function": (3, 7, 8),
    "an environment": (4, 241, 242, 248, 249, 250, 253),
    "a promise, which R evaluates": (5,),
    "a call": (6, 240),
    "an expression": (20,),
    "byte code": (21,),
    "an external pointer": (22,),
    "an S4 object": (25,),
}
# R looks at the first byte alone to choose between its serialisations.
_OTHER_SERIALISATION = re.compile(rb"[AB]\n|\n?A.\s*[-+]?\d|B.(?:[\2\3]\0\0\0|\0\0\0[\2\3])", re.DOTALL)
_LOCALE_ENCODING = re.compile(r"(?i)CP\d{3,4}|ISO-?8859-\d\d?|latin\d|KOI8-[RU]|EUC-(JP|KR)|GBK|BIG5|SJIS")


class _KnownAttributes(NamedTuple):
    data: bytes
    depth: int
    symbols_before: tuple[str, ...]
    symbols_after: tuple[str, ...]
    cost: int
    attributes: Attributes


# Field names are most of an entry's bytes and the same in every entry. Recognising
# a block of attributes that has been read before makes reading twice as fast.
_known: dict[bytes, _KnownAttributes] = {}
_KNOWN_PREFIX, _KNOWN_BYTES, _KNOWN_BLOCKS, _KNOWN_SYMBOLS = 40, 1024, 256, 8


def read(data: bytes) -> Value:
    """The value in an RDS file. Raises `Unusable`, and nothing else, if there is none."""
    serialised, damage, _ = unpack(data)
    return Parser(serialised).read_whole(damage)


class Parser:
    """Reads one value from the unpacked bytes. Afterwards, `at` is where that ends."""

    __slots__ = ("at", "budget", "data", "encoding", "symbols", "wrappers")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 2
        self.budget = MAX_VALUES
        self.encoding = "utf-8"
        self.symbols: tuple[str, ...] | list[str] = ()
        self.wrappers = 0

    def read_whole(self, damage: str | None) -> Value:
        """`damage` is what is wrong with the compression, if anything is."""
        try:
            value = self.read()
        except struct.error:
            raise Unusable(damage or "The data ends early.") from None
        except Unusable as error:
            raise Unusable(damage) if damage and error.code == "unreadable" else error from None
        if damage:
            raise Unusable(damage)
        return value

    def read(self) -> Value:
        if not self.data.startswith(b"X"):
            raise _not_xdr(self.data)
        version = self.word()
        if version not in (2, 3):
            raise Unusable("The file is not RDS of version 2 or 3.")
        self.at += 8
        if version == 3:
            length = self.word()
            if not 0 <= length <= 63:
                raise Unusable("The header is damaged.")
            if (name := self.take(length)) != b"UTF-8":
                self.encoding = _native_encoding(name.decode("latin-1"))
        return self.value(0)

    def word(self) -> int:
        self.at += 4
        return _word(self.data, self.at - 4)[0]  # type: ignore[no-any-return]

    def take(self, size: int) -> bytes:
        if size > MAX_BYTES:
            raise Unusable(f"It declares {size:,} bytes, past {BYTES_LIMIT}.", "too-large")
        chunk = self.data[self.at : self.at + size]
        if len(chunk) != size:
            raise struct.error
        self.at += size
        return chunk

    def charge(self, values: int) -> None:
        self.budget -= values
        if self.budget < 0:
            raise Unusable(f"It declares more than {VALUES_LIMIT}.", "too-large")

    def value(self, depth: int) -> Value:
        if depth > MAX_RDS_DEPTH:
            raise Unusable(f"It is nested past the limit of {MAX_RDS_DEPTH} levels.", "too-large")
        data, at = self.data, self.at
        (flags,) = _word(data, at)
        kind = flags & 0xFF
        if kind not in _VECTORS or flags & S4_BIT:
            self.at = at + 4
            if kind == NULL:
                return None
            if kind == ALTREP and not flags & S4_BIT:
                return self.compact(depth)
            raise _not_data(flags)
        (length,) = _word(data, at + 4)
        self.at = at + 8
        items: Sequence[Any]
        if length == 1 and kind == CHARACTER and self.budget:
            self.budget -= 1
            items = (self.string(depth),)
        elif length == 1 and kind == INTEGER and self.budget:
            self.budget -= 1
            number = self.word()
            items = (None if number == NA_INTEGER else number,)
        else:
            items = self.items(kind, length, depth)
        return Vector(kind, items, self.attributes(depth) if flags & HAS_ATTRIBUTES else NO_ATTRIBUTES)

    def items(self, kind: int, length: int, depth: int) -> Sequence[Any]:
        if length == -1:
            length = int.from_bytes(self.take(8))
        elif length < 0:
            raise Unusable("It declares a negative length.")
        if kind == RAW:
            return self.take(length)
        self.charge(length)
        if kind == LIST:
            return tuple([self.value(depth + 1) for _ in range(length)])
        if kind == CHARACTER:
            return tuple([self.string(depth) for _ in range(length)])
        if kind == DOUBLE:
            return struct.unpack(f">{length}d", self.take(8 * length))
        if kind == COMPLEX:
            return tuple([complex(*pair) for pair in struct.iter_unpack(">dd", self.take(16 * length))])
        numbers = struct.unpack(f">{length}i", self.take(4 * length))
        if kind == LOGICAL:
            return tuple([None if number == NA_INTEGER else number != 0 for number in numbers])
        return tuple([None if number == NA_INTEGER else number for number in numbers])

    def string(self, depth: int) -> str | None:
        flags, length = _two_words(self.data, self.at)
        if flags & 0xFF != STRING:
            raise _not_data(flags)
        self.at += 8
        if length >= 0:
            encoding = "utf-8" if flags & (ASCII | UTF8) else "cp1252" if flags & LATIN1 else self.encoding
            text = self.take(length).decode(encoding, "replace")
            if "\0" in text:
                raise Unusable("A string holds a NUL character, which R refuses.")
        elif length == -1:
            text = None
        else:
            raise Unusable("It declares a negative length.")
        if flags & HAS_ATTRIBUTES:
            self.attributes(depth)
        return text

    def symbol(self, depth: int) -> str:
        flags = self.word()
        if flags & 0xFF == REFERENCE:
            position = (flags >> 8) or self.word()
            if not 1 <= position <= len(self.symbols):
                raise Unusable("It refers to a name that it has not defined.")
            return self.symbols[position - 1]
        if flags & 0xFF != SYMBOL:
            raise _not_data(flags)
        name = self.string(depth + 1) or "NA"
        if isinstance(self.symbols, list):
            self.symbols.append(name)
        elif len(self.symbols) < _KNOWN_SYMBOLS:
            self.symbols += (name,)
        else:
            self.symbols = [*self.symbols, name]
        return name

    def attributes(self, depth: int) -> Attributes:
        start, symbols, budget = self.at, self.symbols, self.budget
        prefix = self.data[start : start + _KNOWN_PREFIX]
        known = _known.get(prefix)
        reusable = self.encoding == "utf-8" and not self.wrappers
        if (
            known
            and reusable
            and known.depth == depth
            and known.symbols_before == symbols
            and self.data.startswith(known.data, start)
        ):
            self.charge(known.cost)
            self.at += len(known.data)
            self.symbols = known.symbols_after
            return known.attributes
        found = self.read_attributes(depth + 1)
        if reusable and isinstance(self.symbols, tuple) and self.at - start <= _KNOWN_BYTES:
            if len(_known) >= _KNOWN_BLOCKS:
                _known.clear()
            block, cost = self.data[start : self.at], budget - self.budget
            _known[prefix] = _KnownAttributes(block, depth, tuple(symbols), self.symbols, cost, found)
        return found

    def read_attributes(self, depth: int) -> Attributes:
        if depth > MAX_RDS_DEPTH + 1:
            raise Unusable(f"It is nested past the limit of {MAX_RDS_DEPTH} levels.", "too-large")
        found: dict[str, Value] = {}
        while (flags := self.word()) & 0xFF != NULL:
            if flags & (0xFF | HAS_TAG | HAS_ATTRIBUTES | S4_BIT) != CELL | HAS_TAG:
                raise _not_data(flags)
            self.charge(2)
            name = self.symbol(depth)
            found.setdefault(name, self.value(depth))
        return found

    def cell(self) -> None:
        """Step into a bare pairlist cell, as ALTREP uses them."""
        flags = self.word()
        if flags & (0xFF | HAS_TAG | HAS_ATTRIBUTES | S4_BIT) != CELL:
            raise _not_data(flags)

    def compact(self, depth: int) -> Vector:
        self.wrappers += 1
        if self.wrappers > MAX_RDS_DEPTH:
            raise Unusable(f"It is nested past the limit of {MAX_RDS_DEPTH} levels.", "too-large")
        self.charge(8)
        self.cell()
        name = self.symbol(depth)
        self.cell()
        package = self.symbol(depth)
        known = name in altrep.SEQUENCES or name in altrep.WRAPPERS or name == altrep.DEFERRED_STRING
        if package != "base" or not known:
            raise Unusable(f"It makes R load the class {name!r:.60} of package {package!r:.60}.", "code")
        self.cell()
        self.value(depth)
        if self.value(depth) is not None:
            raise altrep.malformed()
        if name in altrep.SEQUENCES:
            kind = altrep.SEQUENCES[name]
            items = altrep.sequence(kind, self.value(depth), self.charge)
        else:
            inner = self.wrapped(depth)
            kind, items = (inner.kind, inner.items) if name in altrep.WRAPPERS else altrep.deferred_strings(inner)
        attributes = self.attributes(depth)
        self.wrappers -= 1
        return Vector(kind, items, attributes)

    def wrapped(self, depth: int) -> Vector:
        """The vector in an ALTREP state. R's notes on it follow, as a cell or in place of one."""
        self.cell()
        inner = self.value(depth)
        if _word(self.data, self.at)[0] & 0xFF == CELL:
            self.cell()
            self.value(depth)
        self.value(depth)
        if inner is None:
            raise altrep.malformed()
        return inner


def _not_data(flags: int) -> Unusable:
    kind = flags & 0xFF
    if flags & S4_BIT and (kind in _VECTORS or kind == ALTREP):
        what = "an S4 object"
    else:
        what = next((name for name, kinds in _NOT_DATA.items() if kind in kinds), f"an item of type {kind}")
    return Unusable(f"It holds {what} where only plain data belongs.", "code")


def _not_xdr(data: bytes) -> Unusable:
    if _OTHER_SERIALISATION.match(data):
        return Unusable("It uses R's text or native binary serialisation, which R loads.", "uninspectable")
    if data.startswith(b"version https://git-lfs."):
        return Unusable("It is a Git LFS pointer, not the entry. Run `git lfs pull` to fetch the real file.")
    return Unusable("The file is not RDS." if data else "The file is empty.")


def _native_encoding(name: str) -> str:
    """The writer's locale, for strings with no mark. Python has codecs that no locale uses, some slow."""
    try:
        return codecs.lookup(name).name if _LOCALE_ENCODING.fullmatch(name) else "utf-8"
    except LookupError:
        return "utf-8"
