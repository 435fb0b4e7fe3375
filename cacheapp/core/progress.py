"""How long work says how far it is."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Told how many entries are done, and how many there are. A total of 0 means that it is not known."""


def no_progress(done: int, total: int) -> None:
    """For callers that show none."""
