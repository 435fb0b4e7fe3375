"""What every reader offers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self

from cacheapp.core.limits import MIB
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import harnessr
from cacheapp.formats.records import Problem, Record, Slot
from cacheapp.stores import layout
from cacheapp.stores.base import Size

WHOLE = ""
"""In `marks`, stands for every shard."""

_BATCH_ENTRIES, _BATCH_BYTES = 1_000, 4 * MIB


class Pending(Protocol):
    """An entry that can be sent to another process, and loaded there."""

    @property
    def key(self) -> str: ...

    def load(self) -> Record | None:
        """None if it has gone."""


class Reader(ABC):
    """Entries are grouped in shards by the first two digits of their key, whatever the format."""

    format = harnessr.NAME
    pause = 0.0
    """The least time that a watcher leaves between two listings."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = root
        """What the paths of records are relative to. It differs from `root` where the cache is one file."""

    @abstractmethod
    def marks(self) -> dict[str, int | None]:
        """Cheap to take. A shard's mark changes when an entry is added to it or removed."""

    @abstractmethod
    def shards(self) -> list[str]: ...

    @abstractmethod
    def keys(self, shard: str) -> list[str]:
        """Sorted."""

    @abstractmethod
    def stamps(self, shard: str) -> dict[str, int | None]:
        """By key. No entry is read."""

    @abstractmethod
    def pending(self, keys: Iterable[str]) -> Iterator[Pending]:
        """For keys that this reader has listed, or that it `holds`."""

    @abstractmethod
    def holds(self, key: str) -> bool: ...

    @abstractmethod
    def size(self) -> Size: ...

    @abstractmethod
    def file_sha256(self, path: str) -> str | None:
        """None for what has no bytes of its own to hash: a link, a pipe, or a file that has gone."""

    def find(self, key: str, hint: Slot | None = None) -> Record | None:
        """One entry. `hint` is where the index last saw it, which can spare a listing."""
        return next(self.records([key]), None) if self.holds(key) else None

    def held(self, keys: Sequence[str]) -> list[str]:
        return list(filter(self.holds, keys))

    # The next two are asked inside the index's transactions, so they answer only where that takes no time.

    def is_current(self, key: str, stamp: int) -> bool:
        """False if the entry is known to have changed since it was read."""
        return True

    def is_back(self, key: str) -> bool:
        """True if an entry that had gone is known to be there again."""
        return False

    @property
    def problems(self) -> Mapping[str, Problem]:
        """By path, the files that could not be listed to their end."""
        return {}

    @property
    def unfinished(self) -> bool:
        """Whether the cache's own tool was writing, so that the listing may lack entries."""
        return False

    def all_keys(self) -> Iterator[str]:
        for shard in self.shards():
            yield from self.keys(shard)

    def count(self) -> int:
        return sum(len(self.keys(shard)) for shard in self.shards())

    def records(self, keys: Iterable[str] | None = None) -> Iterator[Record]:
        loaded = (each.load() for each in self.pending(self.all_keys() if keys is None else keys))
        return (record for record in loaded if record)

    def checksums(self, progress: Progress = no_progress) -> Iterator[bytes]:
        """The lines of a `SHA256SUMS` for the cache as it is now."""
        done, total = 0, 0 if progress is no_progress else self.count()
        for shard in self.shards():
            for record in self.records(keys := self.keys(shard)):
                sha256 = self.file_sha256(record.path) if record.data is None else record.sha256
                if sha256:
                    yield layout.checksum_line(record.path, sha256)
            progress(done := done + len(keys), total)

    def digest(self) -> str:
        running = hashlib.sha256()
        for line in self.checksums():
            running.update(line)
        return running.hexdigest()

    def close(self) -> None:  # noqa: B027
        """Release what is held open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def batches(entries: Iterable[Pending]) -> Iterator[list[Pending]]:
    """Pieces of work that are worth sending to another process, and small enough to wait in memory."""
    batch: list[Pending] = []
    size = 0
    for each in entries:
        batch.append(each)
        size += each.size if isinstance(each, Record) else 0
        if len(batch) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
