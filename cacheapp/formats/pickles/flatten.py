"""Turns what a pickle built into a JSON-like tree, within the limits.

A pickle can name one list or string many times over, so the tree may be far larger than the pickle.
"""

import math
import struct
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MAX_JSON_DEPTH, MAX_VALUES, VALUES_LIMIT
from cacheapp.formats.pickles import arrays
from cacheapp.formats.pickles.classes import PRIVATE, Global, Instance
from cacheapp.formats.pickles.machine import NPY_MAGIC


def flatten(value: object) -> Any:
    flattener = _Flattener()
    tree = flattener.tree(value, 0)
    flattener.enter(0, 0)
    return tree


class _Flattener:
    def __init__(self) -> None:
        self._values = self._bytes = 0

    def tree(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            self._bytes += len(value)
            return value
        if isinstance(value, dict):
            self._bytes += sum(map(len, value))
            self.enter(len(value), depth)
            return {key: self.tree(item, depth + 1) for key, item in value.items()}
        if isinstance(value, int):
            return value if value.bit_length() <= 1000 else None
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, list | tuple):
            self.enter(len(value), depth)
            return [self.tree(item, depth + 1) for item in value]
        if isinstance(value, Instance):
            return self._instance(value, depth)
        if isinstance(value, bytes):
            self._bytes += len(value)
            self.enter(0, depth)
            return self.tree(arrays.read(value), depth) if value.startswith(NPY_MAGIC) else f"({len(value):,} bytes)"
        if isinstance(value, Global):
            raise Unusable(f"It holds the class {value.name} itself, for its reader to call.", "code")
        return None

    def _instance(self, instance: Instance, depth: int) -> Any:
        self.enter(1, depth)
        if recipe := instance.made_by.recipe:
            return self.tree(recipe.value(instance), depth + 1)
        if instance.made_by.may_be_called:
            arguments = self.tree(instance.arguments, depth + 1)
            if instance.made_by.name == "datetime.datetime":
                return _iso_time(instance.arguments)
            return arguments[0] if arguments else self.tree(instance.fields, depth)
        state = self.tree(instance.state, depth + 1)
        if isinstance(state, dict) and "__dict__" in state:
            # pydantic keeps the fields that a class does not declare apart, and LiteLLM has its usage there.
            parts = [state["__dict__"], state.get("__pydantic_extra__"), {PRIVATE: state.get(PRIVATE)}]
        else:
            # A class with slots has a pair of dicts.
            parts = state if isinstance(state, list) else [state]
        parts.append(self.tree(instance.fields, depth))
        return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}

    def enter(self, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_JSON_DEPTH:
            raise Unusable(f"The pickle is nested past the limit of {MAX_JSON_DEPTH} levels.", "too-large")
        if self._values > MAX_VALUES:
            raise Unusable(f"The pickle unfolds past {VALUES_LIMIT}.", "too-large")
        if self._bytes > MAX_BYTES:
            raise Unusable(f"The pickle unfolds past {BYTES_LIMIT}.", "too-large")


def _iso_time(arguments: tuple[Any, ...]) -> str | None:
    """A datetime pickles as ten bytes and its time zone, which holds its offset from UTC."""
    with suppress(AttributeError, IndexError, OverflowError, TypeError, ValueError, struct.error):
        year, month, day, hour, minute, second, micro = struct.unpack(">HBBBBB3s", arguments[0])
        offset = timedelta(*arguments[1].arguments[0].arguments) if arguments[1:] else timedelta()
        # The month's top bit marks the second of two equal clock times.
        when = datetime(year, month & 127, day, hour, minute, second, int.from_bytes(micro), timezone(offset))
        return when.isoformat()
    return None
