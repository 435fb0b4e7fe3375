"""Lists and reads the entries of a cache of any format. A reader changes nothing."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Protocol, Self

from cacheapp.core.limits import MIB
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes, EntryRef, Problem

WHOLE = ""
"""In `change_stamps`, stands for every shard."""

_BATCH_ENTRIES, _BATCH_BYTES = 1_000, 4 * MIB


@dataclass(frozen=True, slots=True)
class Size:
    entries: int
    bytes: int


Stamps = dict[str, int | None]
"""By key, a number that changes whenever the entry's file does."""


class Hashes(NamedTuple):
    """Of an entry's file, and of its reply. `reply` is None if the entry answers nothing, or if none was asked for."""

    sha256: str | None
    reply: str | None = None
    has_prompt: bool = False


class Pending(Protocol):
    """An entry that can be sent to another process, and loaded there."""

    @property
    def key(self) -> str: ...

    def load(self) -> EntryBytes | None:
        """Read the record. None if it has gone."""


class Reader(ABC):
    """Entries are grouped in shards by the first two digits of their key, whatever the format."""

    format = harnessr.FORMAT
    pause = 0.0
    """The least time that a watcher leaves between two listings."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = root
        """What the paths of records are relative to. It differs from `root` where the cache is one file."""

    @abstractmethod
    def change_stamps(self) -> dict[str, int | None]:
        """A cheap value for each shard, which changes when an entry is added to it or removed."""

    @abstractmethod
    def shards(self) -> list[str]: ...

    @abstractmethod
    def keys(self, shard: str) -> list[str]:
        """A shard's keys, sorted."""

    @abstractmethod
    def stamps(self, shard: str) -> dict[str, int | None]:
        """A shard's change stamps, by key. No entry is read."""

    @abstractmethod
    def pending(self, keys: Iterable[str]) -> Iterator[Pending]:
        """Entries to load later, for keys that this reader has listed or `holds`."""

    @abstractmethod
    def holds(self, key: str) -> bool: ...

    @abstractmethod
    def size(self) -> Size: ...

    @abstractmethod
    def file_sha256(self, path: str) -> str | None:
        """A file's SHA-256. None for a link, a pipe, or a file that has gone."""

    def find(self, key: str, hint: EntryRef | None = None) -> EntryBytes | None:
        """One entry. `hint` is where the index last saw it, which can spare a listing."""
        return next(self.read_all([key]), None) if self.holds(key) else None

    def held(self, keys: Sequence[str]) -> list[str]:
        return list(filter(self.holds, keys))

    def stamps_by_shard(self, shards: Sequence[str] = layout.SHARDS) -> Iterator[tuple[str, Stamps]]:
        return ((shard, self.stamps(shard)) for shard in shards)

    def stamps_of(self, keys: Sequence[str]) -> Stamps:
        """The stamps of those of the keys that it holds."""
        wanted, listed = set(keys), self.stamps_by_shard(sorted({key[:2] for key in keys}))
        return {key: stamp for _, stamps in listed for key, stamp in stamps.items() if key in wanted}

    def hashes(self, keys: Sequence[str], *, replies: bool) -> dict[str, Hashes]:
        """For keys that it holds. Hashing the replies means decoding each entry."""
        return {each.key: self._hashes(each) if replies else Hashes(each.sha256) for each in self.read_all(keys)}

    def _hashes(self, stored: EntryBytes) -> Hashes:
        if (entry := self.format.entry_or_none(stored)) and (entry.reply.ok or entry.as_seen):
            return Hashes(stored.sha256, entry.reply_hash, entry.has_prompt)
        return Hashes(stored.sha256)

    # The next two are asked inside the index's transactions, so they answer only where that takes no time.

    def is_current(self, key: str, stamp: int) -> bool:
        """Whether an entry is, as far as is known, unchanged since it was read."""
        return True

    def is_back(self, key: str) -> bool:
        """Whether an entry that had gone is known to be there again."""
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

    def read_all(self, keys: Iterable[str] | None = None) -> Iterator[EntryBytes]:
        loaded = (each.load() for each in self.pending(self.all_keys() if keys is None else keys))
        return (stored for stored in loaded if stored)

    def checksums(self, progress: Progress = no_progress) -> Iterator[bytes]:
        """The lines of a `SHA256SUMS` for the cache as it is now."""
        done, total = 0, 0 if progress is no_progress else self.count()
        for shard in self.shards():
            for stored in self.read_all(keys := self.keys(shard)):
                sha256 = self.file_sha256(stored.path) if stored.data is None else stored.sha256
                if sha256:
                    yield layout.checksum_line(stored.path, sha256)
            progress(done := done + len(keys), total)

    def digest(self, more_lines: Iterable[bytes] = ()) -> str:
        running = hashlib.sha256()
        for line in chain(self.checksums(), more_lines):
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
        size += each.size if isinstance(each, EntryBytes) else 0
        if len(batch) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class ListedReader(Reader):
    """For caches that can only be listed whole. It lists once, and keeps that view."""

    _unpacked: tuple[str, dict[str, EntryRef]] = ("", {})

    @abstractmethod
    def _list(self) -> Iterator[EntryRef]: ...

    def shards(self) -> list[str]:
        return sorted(self._packed)

    def keys(self, shard: str) -> list[str]:
        return sorted(self._slots(shard))

    def stamps(self, shard: str) -> dict[str, int | None]:
        return {key: slot.stamp for key, slot in self._slots(shard).items()}

    @cached_property
    def _packed(self) -> dict[str, bytearray]:
        """As text, a million slots take a quarter of the memory that they would as objects."""
        packed: dict[str, bytearray] = defaultdict(bytearray)
        for slot in self._list():
            packed[slot.key[:2]] += f"{slot.key} {slot.stamp} {slot.place}\0".encode()
        return dict(packed)

    def _slots(self, shard: str) -> dict[str, EntryRef]:
        if self._unpacked[0] != shard:
            slots: dict[str, EntryRef] = {}
            for line in self._packed.get(shard, b"").decode().split("\0")[:-1]:
                key, stamp, place = line.split(" ", 2)
                if key in slots:
                    # A second entry under one key must not escape the audit, so it gets a key of its own.
                    key = shard + hashlib.sha256(f"{key} {place}".encode()).hexdigest()[2:]
                slots[key] = EntryRef(key, int(stamp), place)
            self._unpacked = shard, slots
        return self._unpacked[1]
