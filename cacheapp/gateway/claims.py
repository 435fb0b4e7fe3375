"""Lets one process at a time make a streamed call, so that the others replay what it stores.

A plain reply needs none of this: whoever loses the race to store is given the winner's. A stream has been sent by then.
"""

import os
import threading
import time
from contextlib import suppress

from cacheapp.core.errors import CacheappError
from cacheapp.formats import layout
from cacheapp.gateway.upstream import UpstreamCall
from cacheapp.stores.medium import Medium
from cacheapp.system import processes

_FOLDER = f"{layout.OWN}/calls"
_RENEW_SECONDS, _STALE_SECONDS = 5, 15


class Claim:
    """A no-op claim."""

    async def take(self, upstream: UpstreamCall) -> None:
        """Wait until no other process makes the call."""

    def note_progress(self, *, is_reading: bool) -> None:
        """A stream that nobody reads loses its claim, so that a program cannot wait for itself for ever."""

    def release(self) -> None:
        """Let the next process go on. This may be called at any time, and again. It never blocks."""


NO_CLAIM = Claim()


class FileClaim(Claim):
    """A file in the cache, which its holder rewrites every few seconds. If the cache fails, the call goes ahead."""

    def __init__(self, medium: Medium, key: str) -> None:
        self._medium, self._key, self._path = medium, key, f"{_FOLDER}/{key}"
        self.is_released = self._is_reading = self._has_moved = False
        self._seen: tuple[int | None, float] = None, 0.0

    async def take(self, upstream: UpstreamCall) -> None:
        with suppress(CacheappError, OSError):
            while not (self.is_released or await upstream.run_blocking(self._try_to_take)):
                await upstream.sleep(0.05 if self._medium.is_on_disk else 0.5)

    def note_progress(self, *, is_reading: bool) -> None:
        self._is_reading, self._has_moved = is_reading, True

    def release(self) -> None:
        self.is_released = True
        _keeper.wake()

    def renew(self) -> None:
        if self._is_reading or self._has_moved:
            self._has_moved = False
            self._write(by_force=True)

    def delete(self) -> None:
        self._medium.delete([self._key], _FOLDER)

    def _try_to_take(self) -> bool:
        if self._medium.info(layout.CHECKSUMS):
            return True
        found, now = self._medium.info(self._path), time.monotonic()
        if found and found.stamp != self._seen[0]:
            self._seen = found.stamp, now
        if found and now - self._seen[1] < _STALE_SECONDS:
            holder = (self._medium.read(self._path, 1024) or b"").decode(errors="replace").partition(" ")[0]
            if not processes.has_ended(holder):
                return False
        if is_taken := self._write(by_force=found is not None):
            _keeper.hold(self)
        return is_taken

    def _write(self, *, by_force: bool) -> bool:
        text = f"{processes.own_name()} {os.urandom(8).hex()}"
        with self._medium.staged(self._path, [text.encode()], sync=False) as staged:
            if by_force:
                staged.replace()
            return by_force or staged.place()


class _Keeper:
    """The thread that renews this process's claims, and deletes those that are released."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._held: set[FileClaim] = set()

    def hold(self, claim: FileClaim) -> None:
        with self._changed:
            if not self._held:
                threading.Thread(target=self._keep, name="claims", daemon=True).start()
            self._held.add(claim)
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_until_deleted(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._released(), seconds)

    def _released(self) -> list[FileClaim]:
        return [claim for claim in self._held if claim.is_released]

    def _keep(self) -> None:
        next_renewal = time.monotonic() + _RENEW_SECONDS
        while True:
            with self._changed:
                released = self._changed.wait_for(self._released, next_renewal - time.monotonic())
                due = self._held.difference(released) if time.monotonic() >= next_renewal else ()
            next_renewal = time.monotonic() + _RENEW_SECONDS if due else next_renewal
            for work in [*(claim.delete for claim in released), *(claim.renew for claim in due)]:
                with suppress(CacheappError, OSError):
                    work()
            with self._changed:
                self._held.difference_update(released)
                self._changed.notify_all()
                if not self._held:
                    return


def wait_for_released(seconds: float = 5) -> None:
    """Wait until the files of the released claims are gone. Call it before the process ends."""
    _keeper.wait_until_deleted(seconds)


_keeper = _Keeper()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.reset)
