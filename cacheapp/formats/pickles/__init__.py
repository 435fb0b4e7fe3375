"""Reads a pickle as plain data. Nothing that it names is imported or called."""

from dataclasses import dataclass
from typing import Any

from cacheapp.formats.pickles.classes import Expected
from cacheapp.formats.pickles.flatten import flatten
from cacheapp.formats.pickles.machine import Machine

__all__ = ["Expected", "Unpickled", "read"]


@dataclass(frozen=True, slots=True)
class Unpickled:
    """`value` is JSON-like: an object is the dict of its fields. `texts` has every string, used or not."""

    value: Any
    texts: list[str]
    classes: frozenset[str]


def read(data: bytes, expected: Expected) -> Unpickled:
    """Raises `Unusable`, as `code` at the first global that is not expected."""
    machine = Machine(expected)
    value = flatten(machine.run(data))
    return Unpickled(value, machine.texts, frozenset(machine.classes))
