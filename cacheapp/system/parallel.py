"""Spreads work over every core, when there is enough of it."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

WORTH_PROCESSES = 4_000
"""Below this many entries, starting processes costs more than it saves."""

# A server may have many large caches to read. Each takes every core, so they take turns.
_all_cores = threading.Lock()


def parallel_map(
    work: Callable[[Task], Result], jobs: Iterable[Task], *, entries: int, ahead: int = 0
) -> Generator[Result, None, None]:
    """`map`, in other processes if there are enough entries. Only a few results, or `ahead`, wait in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if entries < WORTH_PROCESSES or cores == 1:
        yield from map(work, jobs)
        return
    workers = min(cores, 60, entries // 1000)
    waiting: deque[Future[Result]] = deque()
    with _all_cores:
        # Not fork: the caller may be a server with threads and open database connections.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_follow_parent)
        try:
            for job in jobs:
                waiting.append(pool.submit(work, job))
                if len(waiting) > max(ahead, 2 * workers):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
