"""Lets the server try quick work in its event loop, and give way to a thread where that would hold everyone up."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class MustWait(Exception):
    """Raised before anything has been done or counted, so that the caller can begin again on a thread."""


class _Thread(threading.local):
    must_not_wait = False


this_thread = _Thread()


def refuse_to_wait() -> None:
    if this_thread.must_not_wait:
        raise MustWait


async def here_or_on_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Do work in the event loop if it need not wait, and otherwise on a thread."""
    try:
        return work(*arguments)
    except MustWait:
        import asyncio

        return await asyncio.to_thread(work, *arguments)
