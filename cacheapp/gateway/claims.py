"""Lets one process at a time make a streamed call, so that the others replay what it stores.

A plain reply needs none of this: whoever loses the race to store is given the winner's. A stream has been sent by then.
"""

import asyncio
import os
import time
from contextlib import suppress

from cacheapp.core.errors import CacheappError
from cacheapp.formats import layout
from cacheapp.stores.medium import Medium

_FOLDER = f"{layout.OWN}/calls"
_BEAT_SECONDS, _STALE_SECONDS = 5, 15
_tasks: set[asyncio.Task[None]] = set()


class Claim:
    """One that excludes nobody."""

    async def take(self) -> None:
        """Wait until no other process makes the call."""

    def release(self) -> None:
        """Let the next process go on. This may be called at any time, and again."""


NO_CLAIM = Claim()


class FileClaim(Claim):
    """A file in the cache, which its holder rewrites every few seconds. If the cache fails, the call goes ahead."""

    def __init__(self, medium: Medium, key: str) -> None:
        self._medium, self._key, self._released = medium, key, asyncio.Event()

    async def take(self) -> None:
        stamp, since = None, time.monotonic()
        with suppress(CacheappError, OSError):
            while not self._released.is_set():
                found = await asyncio.to_thread(self._medium.info, f"{_FOLDER}/{self._key}")
                if found and found.stamp != stamp:
                    stamp, since = found.stamp, time.monotonic()
                is_stale = found is not None and time.monotonic() - since > _STALE_SECONDS
                if found is None or is_stale:
                    # A task of its own, so that a caller who leaves now leaves no file behind.
                    taken: asyncio.Future[bool] = asyncio.Future()
                    _tasks.add(task := asyncio.create_task(self._hold(taken, by_force=is_stale)))
                    task.add_done_callback(_tasks.discard)
                    if await asyncio.shield(taken):
                        return
                await asyncio.sleep(0.05 if self._medium.is_on_disk else 0.5)

    def release(self) -> None:
        self._released.set()

    async def _hold(self, may_go_on: asyncio.Future[bool], *, by_force: bool) -> None:
        try:
            with suppress(CacheappError, OSError):
                may_go_on.set_result(await asyncio.to_thread(self._write, by_force))
                if may_go_on.result():
                    while not await self._is_released_within(_BEAT_SECONDS):
                        await asyncio.to_thread(self._write, True)
                    await asyncio.to_thread(self._medium.delete, [self._key], _FOLDER)
        finally:
            if not may_go_on.done():
                may_go_on.set_result(True)

    async def _is_released_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._released.wait(), seconds)
        return self._released.is_set()

    def _write(self, by_force: bool) -> bool:
        with self._medium.staged(f"{_FOLDER}/{self._key}", [os.urandom(8)], sync=False) as staged:
            if by_force:
                staged.replace()
            return by_force or staged.place()


async def all_released() -> None:
    await asyncio.gather(*_tasks)
