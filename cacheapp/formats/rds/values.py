"""R's plain values: NULL (`None`) and vectors, which may carry attributes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

# R's own type numbers, as they appear in a file.
SYMBOL = 1
CELL = 2
STRING = 9
LOGICAL = 10
INTEGER = 13
DOUBLE = 14
COMPLEX = 15
CHARACTER = 16
LIST = 19
RAW = 24
ALTREP = 238
NULL = 254
REFERENCE = 255

IS_OBJECT = 1 << 8
HAS_ATTRIBUTES = 1 << 9
HAS_TAG = 1 << 10
S4_BIT = 16 << 12
LATIN1 = 4 << 12
UTF8 = 8 << 12
ASCII = 64 << 12

NA_INTEGER = -(2**31)

Value: TypeAlias = "Vector | None"
Attributes: TypeAlias = Mapping[str, Value]
NO_ATTRIBUTES: Attributes = MappingProxyType({})


@dataclass(slots=True)
class Vector:
    """A vector of one R type. NA is `None`, except among doubles, where it is a NaN.

    The reader shares attributes between the values that it returns, so never change one.
    """

    kind: int
    items: Sequence[Any]
    attributes: Attributes

    def attribute_strings(self, name: str) -> Sequence[str | None]:
        value = self.attributes.get(name)
        return value.items if value is not None and value.kind == CHARACTER else ()

    def fields(self) -> dict[str | None, Value]:
        """A named list's items. As in R, the first of a name counts."""
        if self.kind != LIST:
            return {}
        names = self.attribute_strings("names")
        found = dict(zip(names, self.items, strict=False))
        if len(found) < len(names):
            found = dict(reversed(list(zip(names, self.items, strict=False))))
        return found


def scalar(kind: int, item: object, **attributes: Value) -> Vector:
    return Vector(kind, (item,), attributes)


def strings(*items: str) -> Vector:
    return Vector(CHARACTER, items, NO_ATTRIBUTES)


def named_list(items: Mapping[str, Value], **attributes: Value) -> Vector:
    return Vector(LIST, tuple(items.values()), {"names": strings(*items), **attributes})


def walk_text(value: Value) -> Iterator[str]:
    """Every string in a value and its attributes, and its raw bytes read as text."""
    pending = [value]
    while pending:
        vector = pending.pop()
        if vector is None:
            continue
        if vector.attributes:
            pending += vector.attributes.values()
        if vector.kind == LIST:
            pending += vector.items
        elif vector.kind == CHARACTER and isinstance(vector.items, tuple):
            yield from filter(None, vector.items)
        elif isinstance(vector.items, bytes):
            yield vector.items.decode("utf-8", "replace")
