"""The lock that orders changes to one directory, across threads and processes."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cacheapp import files
from cacheapp.core.errors import Unavailable
from cacheapp.stores import layout

WAIT_SECONDS = 60

# Threads queue here, so that only one of them at a time polls the lock file.
_queues: dict[str, threading.Lock] = {}
# Directories whose lock was not freed in time. Until it is, nobody waits for it again.
_stuck: set[str] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)


@contextmanager
def locked(root: str) -> Iterator[None]:
    import filelock  # Slow to import, and programs that only read never need it.

    patience = 0 if root in _stuck else WAIT_SECONDS
    deadline = time.monotonic() + patience
    queue = _queues.setdefault(root, threading.Lock())
    if not queue.acquire(timeout=patience):
        raise _busy(root)
    try:
        lock = filelock.FileLock(os.path.join(files.make_folder(root, layout.OWN), "lock"))
        try:
            lock.acquire(timeout=max(0, deadline - time.monotonic()), poll_interval=0.002)
        except filelock.Timeout:
            raise _busy(root) from None
        _stuck.discard(root)
        try:
            yield
        finally:
            lock.release()
    finally:
        queue.release()


def _busy(root: str) -> Unavailable:
    _stuck.add(root)
    return Unavailable(f"{root} has been locked for {WAIT_SECONDS} s by another change. Try again.", "busy")
