"""Keeps a database answer for a second, so that a stream of hits makes no queries."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_SECONDS = 1.0


class Memo(Generic[T]):
    """Only what was found is kept: something new works at once, and a stranger cannot fill memory."""

    def __init__(self, load: Callable[[str], T | None]) -> None:
        self._load = load
        self._found: dict[str, tuple[T, float]] = {}

    def get(self, name: str) -> T | None:
        now = time.monotonic()
        found = self._found
        held = found.get(name)
        if held and now < held[1]:
            return held[0]
        value = self._load(name)
        if value is None:
            found.pop(name, None)
        else:
            found[name] = value, now + _SECONDS
        return value

    def forget(self) -> None:
        self._found = {}
