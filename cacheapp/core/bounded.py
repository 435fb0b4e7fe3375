"""Keeps memory within bounds: a table of things that can be made again, and a lock for work on large bodies."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_OVERHEAD = 1024
_LARGE, _large_lock = 1024 * 1024, threading.RLock()


class BoundedMemo(Generic[K, V]):
    """When it is full it drops its older half. It needs no lock, and reading it costs what a dict does."""

    def __init__(self, budget: int) -> None:
        self._items: dict[K, V] = {}
        self._newer: set[K] = set()
        self._half, self._weight = budget // 2, 0
        self.get = self._items.get

    def put(self, key: K, value: V, size: int) -> None:
        if size + _OVERHEAD > 2 * self._half:
            return
        self._weight += size + _OVERHEAD
        if self._weight > self._half:
            kept, self._newer, self._weight = self._newer, set(), size + _OVERHEAD
            for old in set(self._items.copy()).difference(kept.copy()):
                self._items.pop(old, None)
        self._items[key] = value
        self._newer.add(key)


def large_body_lock(size: int) -> AbstractContextManager[object]:
    """Reading a body takes several times its size, so only one large one is read at a time."""
    return _large_lock if size > _LARGE else nullcontext()
