"""Numbers the identical requests of a run."""

import heapq
import threading
from collections import Counter


class Draws:
    """Gives each request the lowest draw that is neither used up nor held by a call in flight."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next: Counter[str] = Counter()
        self._returned: dict[str, list[int]] = {}

    def take(self, identity: str) -> int:
        with self._lock:
            if returned := self._returned.get(identity):
                return heapq.heappop(returned)
            self._next[identity] += 1
            return self._next[identity] - 1

    def give_back(self, identity: str, draw: int) -> None:
        """Free a draw whose call gave the program no kept reply, so that its retry takes it."""
        with self._lock:
            heapq.heappush(self._returned.setdefault(identity, []), draw)
