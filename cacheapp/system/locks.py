"""The lock that orders changes to one directory, across threads and processes."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TypeVar

from cacheapp.core.errors import Unavailable
from cacheapp.system import writing

T = TypeVar("T")

WAIT_SECONDS = 60

# Threads queue here, so that only one of them at a time polls the lock file.
_queues: dict[str, threading.Lock] = {}
# Directories whose lock was not freed in time. Until it is, nobody waits for it again.
_stuck: set[str] = set()
_lines: dict[str, deque["_Turn"]] = {}
_file_locks: dict[str, Any] = {}
if hasattr(os, "register_at_fork"):
    for _table in (_queues, _lines, _file_locks):
        os.register_at_fork(after_in_child=_table.clear)


@contextmanager
def locked(root: str) -> Iterator[None]:
    import filelock  # Slow to import, and programs that only read never need it.

    patience = 0 if root in _stuck else WAIT_SECONDS
    deadline = time.monotonic() + patience
    queue = _queues.setdefault(root, threading.Lock())
    if not queue.acquire(timeout=patience):
        raise _busy(root)
    try:
        path = os.path.join(writing.make_folder(root, writing.OWN_FOLDER), "lock")
        is_first = path not in _file_locks or not os.path.exists(path)
        lock = _file_locks.get(path) or _file_locks.setdefault(path, filelock.FileLock(path, thread_local=False))
        try:
            lock.acquire(timeout=max(0, deadline - time.monotonic()), poll_interval=0.002)
        except filelock.Timeout:
            raise _busy(root) from None
        _stuck.discard(root)
        try:
            if is_first:
                writing.follow_group(path)
                writing.write_git_files(os.path.dirname(path))
            yield
        finally:
            lock.release()
    finally:
        queue.release()


class _Turn:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.result: Future[Any] = Future()
        self.woken = threading.Lock()
        self.woken.acquire()


def run_under_lock(root: str, work: Callable[[], T]) -> T:
    """Run a short piece of work under the lock, perhaps on another thread.

    Taking the lock costs more than a write's last step, so the first in line runs the work of all who wait.
    """
    turn = _Turn(work)
    line = _lines.setdefault(root, deque())
    line.append(turn)
    try:
        while not turn.result.done():
            if line and line[0] is turn:
                _serve(root, line)
            else:
                turn.woken.acquire(timeout=1)
    except BaseException:
        # An interrupted thread must not hold up the line.
        turn.result.cancel()
        with suppress(ValueError):
            line.remove(turn)
        raise
    result: T = turn.result.result()
    return result


def _serve(root: str, line: deque[_Turn]) -> None:
    batch, failure = [line[0]], None
    try:
        with locked(root):
            for turn in (batch := list(line.copy())):
                if turn.result.set_running_or_notify_cancel():
                    try:
                        turn.result.set_result(turn.work())
                    except Exception as error:
                        turn.result.set_exception(error)
    except Exception as error:
        failure = error
    finally:
        for turn in reversed(batch):
            if not turn.result.done():
                turn.result.set_exception(failure or Unavailable(f"A write to {root} was interrupted."))
            with suppress(ValueError):
                line.remove(turn)
        for turn in [*batch[1:], *islice(line.copy(), 1)]:
            with suppress(RuntimeError):
                turn.woken.release()


def _busy(root: str) -> Unavailable:
    _stuck.add(root)
    return Unavailable(f"{root} has been locked for {WAIT_SECONDS} s by another change. Try again.", "busy")
