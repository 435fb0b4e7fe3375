"""Reads an RDS file as dicts and scalars, in one step if it has the shape of one that was read before.

Entries differ only in their scalars. So a file that the parser has accepted gives a regular expression, in which all
its other bytes stand as they are. A file that matches is one that the parser would read in just the same way.
"""

import itertools
import re
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from operator import call, itemgetter
from typing import Any, NamedTuple

from cacheapp.core.limits import MIB
from cacheapp.formats.rds.reader import Parser
from cacheapp.formats.rds.unpack import unpack
from cacheapp.formats.rds.values import CHARACTER, DOUBLE, INTEGER, LIST, LOGICAL, NA_INTEGER, Value, Vector, walk_text

CLASS = 0
"""The key under which a list's dict has its classes."""

_LEVELS = 3
_LARGEST, _MOST_FIXED_BYTES, _MOST_SCALARS, _MOST_SHAPES = MIB, 4096, 100, 8
# Making an expression costs as much as parsing dozens of files, which a cache of many shapes must not pay for each.
_LEARN_EVERY = 100


class Plain(NamedTuple):
    value: Any
    """To three levels, a list is a dict, and a vector of one item is that item. All else is a `Vector`."""
    strings: Iterable[str]
    rest: bytes
    """What follows the value, inside the compression or after it. R ignores that."""


class _Shape(NamedTuple):
    """A pool holds a file's scalars, then the constants, and then each list as it is made from what is before it."""

    match: Callable[[bytes], re.Match[bytes] | None]
    converters: list[Callable[[bytes], Any]]
    constants: list[Any]
    lists: list[tuple[tuple[Any, ...], Callable[[list[Any]], Any]]]
    fixed_strings: tuple[str, ...]


_shapes: tuple[_Shape, ...] = ()
_parsed = itertools.count(1)


def read(data: bytes) -> Plain:
    """Raises `Unusable`, and nothing else, if the file holds no plain data."""
    global _shapes
    serialised, damage, after = unpack(data)
    is_usual = not damage and len(serialised) <= _LARGEST
    for shape in _shapes if is_usual else ():
        if found := shape.match(serialised):
            with suppress(ValueError):
                pool = [*map(call, shape.converters, found.groups()), *shape.constants]
                for names, pick in shape.lists:
                    pool.append(dict(zip(names, pick(pool), strict=False)))
                texts = (each for each in pool[: len(shape.converters)] if type(each) is str)
                return Plain(pool[-1], itertools.chain(texts, shape.fixed_strings), after)
    value = (parser := Parser(serialised)).read_whole(damage)
    if is_usual and parser.at == len(serialised) and not next(_parsed) % _LEARN_EVERY and (new := _learn(serialised)):
        _shapes = (new, *_shapes[: _MOST_SHAPES - 1])
    return Plain(_plain(value, _LEVELS, _item), walk_text(value), serialised[parser.at :] + after)


def _plain(value: Value, levels: int, scalar: Callable[[Vector], Any]) -> Any:
    if value is None:
        return None
    if value.kind == LIST and levels:
        made: dict[Any, Any] = {name: _plain(item, levels - 1, scalar) for name, item in value.fields().items()}
        return made | {CLASS: value.attribute_strings("class")}
    is_days = value.kind in (INTEGER, DOUBLE) and "Date" in value.attribute_strings("class")
    return scalar(value) if value.kind in _SCALARS and len(value.items) == 1 and not is_days else value


def _item(vector: Vector) -> Any:
    return vector.items[0]


class _Tracer(Parser):
    """Notes where the item of each vector starts, if that is written in the usual way."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.starts: dict[int, tuple[Vector, int]] = {}

    def value(self, depth: int) -> Value:
        start, found = self.at, super().value(depth)
        if found and self.data[start + 3 : start + 8] == bytes([found.kind, 0, 0, 0, 1]):
            self.starts[id(found)] = found, start + 8
        return found


class _Slot(NamedTuple):
    start: int
    vector: Vector


def _learn(serialised: bytes) -> _Shape | None:
    tracer, slots = _Tracer(serialised), list[_Slot]()

    def slot(vector: Vector) -> Any:
        if id(vector) not in tracer.starts:
            return _item(vector)
        slots.append(_Slot(tracer.starts[id(vector)][1], vector))
        return slots[-1]

    top = _plain(value := tracer.read(), _LEVELS, slot)
    if tracer.encoding != "utf-8" or not isinstance(top, dict) or len(slots) > _MOST_SCALARS:
        return None
    slots.sort(key=itemgetter(0))
    pattern, fixed_bytes, at = b"", 0, 0
    for start, vector in slots:
        expression = _SCALARS[vector.kind][0]
        if not (own := re.compile(expression, re.DOTALL).match(serialised, start)):
            return None
        pattern += re.escape(serialised[at:start]) + expression
        fixed_bytes, at, vector.items = fixed_bytes + start - at, own.end(), ()
    if fixed_bytes + len(serialised) - at > _MOST_FIXED_BYTES:
        return None
    match = re.compile(pattern + re.escape(serialised[at:]), re.DOTALL).fullmatch
    converters = [_SCALARS[each.vector.kind][1] for each in slots]
    return _Shape(match, converters, *_recipe(top, slots), tuple(walk_text(value)))


def _recipe(top: dict[Any, Any], slots: list[_Slot]) -> tuple[list[Any], list[Any]]:
    """The constants and the lists of a shape."""
    constants: list[Any] = []
    lists: list[dict[Any, Any]] = []

    def gather(made: dict[Any, Any]) -> None:
        for item in made.values():
            if isinstance(item, dict):
                gather(item)
            elif not isinstance(item, _Slot):
                constants.append(item)
        lists.append(made)

    gather(top)
    places = {id(each): place for place, each in enumerate([*slots, *constants, *lists])}
    # With one place, `itemgetter` would give no tuple.
    return constants, [(tuple(each), itemgetter(*(places[id(item)] for item in each.values()), 0)) for each in lists]


@lru_cache(maxsize=4096)
def _integer(data: bytes) -> int | None:
    number = int.from_bytes(data, signed=True)
    return None if number == NA_INTEGER else number


@lru_cache(maxsize=16)
def _logical(data: bytes) -> bool | None:
    number = _integer(data)
    return None if number is None else number != 0


def _string(data: bytes) -> str | None:
    """A string has no NUL, and one follows it. That is how the expression finds its end, which is checked here."""
    if int.from_bytes(data[:4]) == len(data) - 4:
        return data[4:].decode("utf-8", "replace")
    if data != b"\xff\xff\xff\xff":
        raise ValueError
    return None


_SCALARS: dict[int, tuple[bytes, Callable[[bytes], Any]]] = {
    LOGICAL: (b"(.{4})", _logical),
    INTEGER: (b"(.{4})", _integer),
    DOUBLE: (b"(.{8})", lambda data: struct.unpack(">d", data)[0]),
    # Marked as ASCII, as UTF-8, or not at all.
    CHARACTER: (rb"\x00[\x00\x04][\x00\x80]\x09(.{4}[^\x00]*+)", _string),
}
