"""Reads a cache's kept requests into an index in memory, a little at a time or on every core."""

import math
import multiprocessing
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import filterfalse

from cacheapp.core.errors import Unusable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import harnessr
from cacheapp.runs.outline import Outline
from cacheapp.runs.similar import Candidate, SimilarRequests, Sketch, Sketcher, best_candidates
from cacheapp.stores.base import Store
from cacheapp.stores.reader import Pending, batches
from cacheapp.system import files


class ScannedIndex:
    """Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._stores = [each for each in (store, store.fallback) if each and not each.rest and each.format.is_native]
        self._index, self._sketcher, self._lock = SimilarRequests(), Sketcher(), threading.Lock()
        self._seen: set[int] = set()
        self._reading: Iterator[Sketch] | None = None
        self._listing_began = self._next_listing = 0.0

    def lacks_requests(self) -> bool:
        return self._index.lacks_requests()

    def search(self, request: Outline, before: float) -> list[Candidate]:
        with self._lock:
            return best_candidates(self._index.search(request, before))

    def skip(self, keys: Iterable[str]) -> None:
        """Leave out entries that cannot explain anything, such as a run's own."""
        self._seen.update(map(hash, keys))

    def read(self, seconds: float = math.inf, progress: Progress = no_progress) -> bool:
        """Read the entries that are new, for at most so long. Returns whether all have been read."""
        asked = time.monotonic()
        if not self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        try:
            while self._reading or self._listing_began < asked:
                if self._reading is None:
                    self._listing_began = time.monotonic()
                    entries = (entry for store in self._stores for entry in store.entries(self._has_read))
                    self._reading = map(self._sketcher.sketch, entries)
                reading, self._reading = self._reading, None
                for sketch in reading:
                    self._add(sketch, progress)
                    if time.monotonic() - asked > seconds:
                        self._reading = reading
                        return False
            return True
        finally:
            self._lock.release()

    def read_if_due(self, seconds: float) -> bool:
        """As `read`. Listing a large cache takes long, so a flood of misses does it only now and then."""
        if self._reading is None and time.monotonic() < self._next_listing:
            return True
        if is_read := self.read(seconds):
            self._next_listing = time.monotonic() + min(60, 10 * (time.monotonic() - self._listing_began))
        return is_read

    def read_in_parallel(self, progress: Progress = no_progress) -> None:
        """Read all that is new in worker processes, which only a command of ours may start."""
        from cacheapp.system.parallel import parallel_map

        with self._lock:
            self._reading = None
            for store in self._stores:
                with files.translate_os_errors(f"read {store.location}"), store.reader() as reader:
                    keys = list(filterfalse(self._has_read, reader.all_keys()))
                    with closing(parallel_map(_sketch_all, batches(reader.pending(keys)), entries=len(keys))) as parts:
                        for sketch in (sketch for part in parts for sketch in part):
                            self._add(sketch, progress)

    def _add(self, sketch: Sketch, progress: Progress) -> None:
        self._seen.add(hash(sketch.key))
        self._index.add(sketch)
        progress(self._index.entries, 0)

    def _has_read(self, key: str) -> bool:
        return hash(key) in self._seen


_own_sketcher = cache(Sketcher)


def _sketch_all(entries: list[Pending]) -> list[Sketch]:
    """A worker keeps its sketcher from one batch to the next, and so goes on knowing what is common."""
    made, sketcher = [], _own_sketcher() if multiprocessing.parent_process() else Sketcher()
    for each in entries:
        with suppress(Unusable):
            if (record := each.load()) and record.data:
                made.append(sketcher.sketch(harnessr.decode(record.key, record.data).entry))
    return made
