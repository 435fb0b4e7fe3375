"""How long work says how far it is."""

from collections.abc import Callable

from cacheapp.core.errors import Cancelled

Progress = Callable[[int, int], None]
"""Told how many entries are done, and how many there are. A total of 0 is not known. It may raise `Cancelled`."""


def no_progress(done: int, total: int) -> None:
    """Ignore progress."""


def is_cancelled(progress: Progress, done: int, total: int) -> bool:
    """Report progress, for work that stops by returning what it has done so far."""
    try:
        progress(done, total)
    except Cancelled:
        return True
    return False
