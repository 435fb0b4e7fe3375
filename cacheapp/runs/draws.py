"""Gives each call of a run a sample of its own."""

import heapq
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from cacheapp.core.jsontext import Node


class Hints(NamedTuple):
    """What a program's process says of a call. Only `scope` is part of its key."""

    scope: tuple[str, ...] = ()
    caller: str | None = None
    counter: str = ""
    """Calls with different counters do not know of each other's draws."""
    cell: str = ""
    execution: str = ""
    """A cell that is executed again takes the draws of its last execution again."""

    @classmethod
    def from_json(cls, told: Node) -> "Hints":
        scope = tuple(each.text for each in told["scope"])
        return cls(scope, told["caller"].text or None, *(told[name].text for name in ("counter", "cell", "execution")))


NO_HINTS = Hints()


class Draws:
    """Which draws of each request, and which entries, the run's calls have taken. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken: set[Hashable] = set()
        self._next: Counter[tuple[str, str]] = Counter()
        self._returned: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._cells: dict[str, tuple[str, list[tuple[str, str, int]]]] = {}

    def take(self, request: str, hints: Hints, wanted: Iterable[int], is_used: Callable[[int], bool]) -> int:
        """The first of the `wanted` draws that is free, or else the lowest. `is_used` rules some out."""
        with self._lock:
            self._begin_execution(hints)
            identity = hints.counter, request
            draw = next((each for each in wanted if (*identity, each) not in self._taken and not is_used(each)), None)
            while draw is None:
                if self._returned.get(identity):
                    draw = heapq.heappop(self._returned[identity])
                else:
                    draw, self._next[identity] = self._next[identity], self._next[identity] + 1
                draw = None if (*identity, draw) in self._taken or is_used(draw) else draw
            self._hold(hints, (*identity, draw))
            return draw

    def give_back(self, request: str, hints: Hints, draw: int) -> None:
        """Free a draw whose call gave the program no kept reply, so that its retry takes it."""
        with self._lock:
            self._free((hints.counter, request, draw))

    def take_entry(self, key: str, hints: Hints) -> bool:
        """Returns false if another call has this entry."""
        with self._lock:
            self._begin_execution(hints)
            if is_free := (hints.counter, key, -1) not in self._taken:
                self._hold(hints, (hints.counter, key, -1))
            return is_free

    def give_back_entry(self, key: str, hints: Hints) -> None:
        with self._lock:
            self._taken.discard((hints.counter, key, -1))

    def _hold(self, hints: Hints, taken: tuple[str, str, int]) -> None:
        self._taken.add(taken)
        if hints.cell:
            self._cells[hints.cell][1].append(taken)

    def _free(self, taken: tuple[str, str, int]) -> None:
        for _, held in self._cells.values():
            if taken in held:
                held.remove(taken)
        self._taken.discard(taken)
        if 0 <= taken[2] < self._next[taken[:2]]:
            heapq.heappush(self._returned[taken[:2]], taken[2])

    def _begin_execution(self, hints: Hints) -> None:
        if hints.cell and self._cells.get(hints.cell, ("",))[0] != hints.execution:
            for taken in self._cells.pop(hints.cell, ("", []))[1]:
                self._free(taken)
            self._cells[hints.cell] = hints.execution, []
