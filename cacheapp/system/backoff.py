"""What to do about a service that fails: try again a few times, or leave it alone for a while."""

import time
from collections.abc import Callable
from typing import TypeVar

from cacheapp.core.errors import Unavailable

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 5, 120
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15)


class Backoff:
    """After a failure, refuses calls for ten times as long as the service made us wait."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pause, self._until, self._message = 0.0, 0.0, ""

    def begin(self) -> float:
        """Returns the time, or raises `Unavailable`. After a pause one caller tries, and the others go on without."""
        if (now := time.monotonic()) < self._until:
            raise Unavailable(self._message)
        self._until = now + self._pause if self._pause else 0
        return now

    def failed(self, began: float, message: str) -> Unavailable:
        now = time.monotonic()
        self._pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, 10 * (now - began)))
        self._until, self._message = now + self._pause, message
        return Unavailable(message)


def retrying(work: Callable[[], T], backoff: Backoff | None = None) -> T:
    """Do work that is safe to repeat, for up to half a minute while its service is unavailable or busy."""
    for pause in RETRY_SECONDS:
        try:
            return work()
        except Unavailable as error:
            if error.code not in ("unavailable", "busy"):
                raise
        time.sleep(pause)
        if backoff:
            backoff.reset()
    return work()
