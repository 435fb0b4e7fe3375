"""Keeps a database answer for a second, so that a stream of hits makes no queries."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from django.db import connection

T = TypeVar("T")

_SECONDS, _GRACE_SECONDS = 1.0, 0.2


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
        if held and now < held[1] + _GRACE_SECONDS:
            # One thread asks the database, and the others go on with what they have.
            found[name] = held[0], held[1] + _GRACE_SECONDS
        was_connected = connection.connection is not None
        try:
            value = self._load(name)
        finally:
            # Any of hundreds of threads may get here, outside a request that Django would tidy up after.
            if not was_connected:
                connection.close()
        if value is None:
            found.pop(name, None)
        else:
            found[name] = value, now + _SECONDS
        return value

    def forget(self) -> None:
        self._found = {}
