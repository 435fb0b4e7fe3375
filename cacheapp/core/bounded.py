"""A table of things that can be made again, which stays within a budget of memory."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_OVERHEAD = 1024


class BoundedMemo(Generic[K, V]):
    """When it is full it starts afresh. So it needs no lock, and reading it costs what a dict does."""

    def __init__(self, budget: int) -> None:
        self._items: dict[K, V] = {}
        self._budget, self._weight = budget, 0
        self.get = self._items.get

    def put(self, key: K, value: V, size: int) -> None:
        self._weight += size + _OVERHEAD
        if self._weight > self._budget:
            self._items.clear()
            self._weight = 0
        else:
            self._items[key] = value
