"""Reads a cache's kept requests into an index in memory, a little at a time or on every core."""

import math
import multiprocessing
import threading
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import filterfalse
from typing import NamedTuple

from cacheapp.core.errors import Unusable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.runs import outline, similar
from cacheapp.stores.base import Store
from cacheapp.stores.reader import Pending, batches
from cacheapp.system import os_errors

_MAX_REQUESTS, _SEGMENT, _CELLS, _LOW = 1_000_000, 200_000, 1 << 23, (1 << 32) - 1
_MOST_PHRASES = 24


class _Sketch(NamedTuple):
    """What the index needs of one entry. The first feature stands for the whole request."""

    key: str
    created: float
    features: list[int]


class _Counts(bytearray):
    """How many requests have each feature, up to `COMMON`. Features may share a cell."""

    def __init__(self) -> None:
        super().__init__(_CELLS)

    def add(self, feature: int) -> bool:
        """Count one more request with a feature, unless it is common already. Returns whether it did."""
        if is_rare := self[feature % _CELLS] < similar.COMMON:
            self[feature % _CELLS] += 1
        return is_rare

    def sketch(self, entry: Entry) -> _Sketch:
        """Without the features that have been found to be common."""
        if not entry.request:
            return _Sketch(entry.key, entry.created or 0, [])
        question = outline.question(request := outline.outline(entry.request))
        whole, *others = similar.signatures(request, question)
        phrases = list(filter(self.add, map(_phrase_hash, similar.phrases(question))))
        return _Sketch(entry.key, entry.created or 0, [whole, *filter(self.add, others), *phrases[-_MOST_PHRASES:]])


class ScannedIndex:
    """A `RequestIndex` for a cache that no server has indexed. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._stores = [each for each in (store, store.fallback) if each and not each.rest and each.format.is_native]
        self._sketched, self._posted, self._lock = _Counts(), _Counts(), threading.Lock()
        self._seen: set[int] = set()
        self._reading: Iterator[_Sketch] | None = None
        self._listing_began = self._next_listing = 0.0
        self._count = 0
        # Each posting is a feature in the high half and a request's number in the low half.
        self._segments: list[array[int]] = []
        self._recent: list[int] = []
        self._numbers: dict[int, int] = {}
        self._stored: list[str] = []

    def with_signature(self, signature: int) -> list[int]:
        low, found = (signature & _LOW) << 32, []
        with self._lock:
            self._close_segment()
            for segment in self._segments:
                start = bisect_left(segment, low)
                found += [each & _LOW for each in segment[start : bisect_left(segment, low + _LOW, start)]]
        return found

    def with_phrase(self, phrase: str) -> list[int]:
        return self.with_signature(_phrase_hash(phrase))

    def entries(self, numbers: Iterable[int]) -> Iterator[tuple[int, float, str]]:
        for number in numbers:
            yield from ((number, float(date), key) for date, key in map(str.split, self._stored[number].splitlines()))

    def has_entries(self, before: float) -> bool:
        return bool(self._count)

    def lacks_requests(self) -> bool:
        return bool(self._count and not self._stored)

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
                    self._reading = map(self._sketched.sketch, entries)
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
                with os_errors.translated(f"read {store.location}"), store.reader() as reader:
                    keys = list(filterfalse(self._has_read, reader.all_keys()))
                    with closing(parallel_map(_sketch_all, batches(reader.pending(keys)), entries=len(keys))) as parts:
                        for sketch in (sketch for part in parts for sketch in part):
                            self._add(sketch, progress)

    def _add(self, sketch: _Sketch, progress: Progress) -> None:
        self._seen.add(hash(sketch.key))
        self._count += 1
        progress(self._count, 0)
        if not sketch.features:
            return
        line = f"{sketch.created:.6f} {sketch.key}\n"
        if (number := self._numbers.get(sketch.features[0])) is not None:
            self._stored[number] += line
        elif (number := len(self._stored)) < _MAX_REQUESTS:
            self._numbers[sketch.features[0]] = number
            self._stored.append(line)
            self._recent += [(each & _LOW) << 32 | number for each in sketch.features if self._posted.add(each)]
            if len(self._recent) >= _SEGMENT:
                self._close_segment()

    def _close_segment(self) -> None:
        if self._recent:
            small = self._segments.pop() if self._segments and len(self._segments[-1]) < _SEGMENT else ()
            self._segments.append(array("Q", sorted([*small, *self._recent])))
            self._recent = []

    def _has_read(self, key: str) -> bool:
        return hash(key) in self._seen


_own_counts = cache(_Counts)


def _phrase_hash(phrase: str) -> int:
    return similar.stable_hash(f"phrase {phrase}")


def _sketch_all(entries: list[Pending]) -> list[_Sketch]:
    """A worker keeps its counts from one batch to the next, and so goes on knowing what is common."""
    made, counts = [], _own_counts() if multiprocessing.parent_process() else _Counts()
    for each in entries:
        with suppress(Unusable):
            if (stored := each.load()) and stored.data:
                made.append(counts.sketch(harnessr.decode(stored.key, stored.data, check_body=False).entry))
    return made
