"""Reads entry files and applies the rules, on every core when there are many."""

import hashlib
import multiprocessing
import os
import re
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from cacheapp import files
from cacheapp.audit import rules
from cacheapp.core.errors import Unusable
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.formats.rds.unpack import unpack
from cacheapp.stores import layout

Job = TypeVar("Job")
Result = TypeVar("Result")

Progress = Callable[[int, int], None]
"""Told how many entries are done, and how many there are."""

_LENGTH = re.compile(r"[\x00-\x1f\x8c][0-9A-Za-z_-]")
WORTH_PROCESSES = 4_000
"""Below this many entries, starting processes costs more than it saves."""

# A server may have many large caches to read. Each takes every core, so they take turns.
_all_cores = threading.Lock()


@dataclass(frozen=True, slots=True)
class Inspection:
    """`entry` is None if the file is unusable, and `data` is None if it could not even be read."""

    key: str
    entry: Entry | None
    data: bytes | None
    problems: list[rules.Problem]

    @property
    def sha256(self) -> str | None:
        return None if self.data is None else hashlib.sha256(self.data).hexdigest()


def inspect(root: str, key: str) -> Inspection | None:
    """None if the file has gone. The caller has checked that the shard is a real folder."""
    data = None
    try:
        data = files.read(layout.entry_path(root, key))
        if data is None:
            return None
        decoded = harnessr.decode(key, data)
    except Unusable as error:
        return Inspection(key, None, data, [(error.code, str(error)), *_secrets_in(data)])
    except OSError as error:
        return Inspection(key, None, None, [("uninspectable", f"It cannot be read: {error.strerror}.")])
    return Inspection(key, decoded.entry, data, rules.check_file(decoded))


def _secrets_in(data: bytes | None) -> list[rules.Problem]:
    """A file that holds no entry still travels with the cache."""
    try:
        text = unpack(data or b"")[0].decode("latin-1")
    except Unusable:
        return []
    # In a binary file, the last byte of a string's length can be a letter, and would hide the word that follows it.
    return rules.check_secrets(text) or rules.check_secrets(_LENGTH.sub("  ", text))


def inspect_all(root: str, keys: Iterable[str] | None = None) -> Iterator[Inspection]:
    for key in layout.all_keys(root) if keys is None else keys:
        if inspection := inspect(root, key):
            yield inspection


def no_progress(done: int, total: int) -> None:
    """For callers that show none."""


def spread(work: Callable[[Job], Result], jobs: Iterable[Job], *, entries: int) -> Generator[Result, None, None]:
    """`map`, in other processes if there are enough entries. Only a few results wait in memory."""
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
                if len(waiting) > 2 * workers:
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
