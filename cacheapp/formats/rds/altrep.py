"""Expands the compact vectors (ALTREP) that base R writes, without spelling them out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.keys.r_hash import format_double
from cacheapp.formats.rds.values import CHARACTER, DOUBLE, INTEGER, Value

SEQUENCES = {"compact_intseq": INTEGER, "compact_realseq": DOUBLE}
WRAPPERS = frozenset(f"wrap_{kind}" for kind in ("integer", "logical", "real", "complex", "raw", "string", "list"))
DEFERRED_STRING = "deferred_string"


class _Computed(Sequence[Any]):
    """Items made when asked for, since a few bytes can stand for millions of them."""

    def __init__(self, length: int, item: Callable[[int], Any]) -> None:
        self._positions = range(length)
        self._item = item

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: Any) -> Any:
        return self._item(self._positions[position])


def sequence(kind: int, state: Value, charge: Callable[[int], None]) -> Sequence[Any]:
    if state is None or state.kind not in (DOUBLE, INTEGER) or len(state.items) != 3:
        raise malformed()
    if not all(item is not None and math.isfinite(item) for item in state.items) or state.items[0] < 0:
        raise malformed()
    length, start, step = state.items
    charge(int(length))
    number = int if kind == INTEGER else float
    start, step = number(start), number(step)
    return _Computed(int(length), lambda position: start + position * step)


def deferred_strings(numbers: Value) -> tuple[int, Sequence[Any]]:
    if numbers is None or numbers.kind not in (DOUBLE, INTEGER):
        raise malformed()

    def text(position: int) -> str | None:
        number = numbers.items[position]
        if number is None or number != number:
            return None
        return format_double(number) if numbers.kind == DOUBLE else str(number)

    return CHARACTER, _Computed(len(numbers.items), text)


def malformed() -> Unusable:
    return Unusable("It holds a compact vector that R would never write.", "code")
