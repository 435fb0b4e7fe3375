"""A cache's trash: removed and replaced entries, by batch, laid out as the cache is.

Every method that changes it expects the caller to hold the cache's lock.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cacheapp.core.errors import BadInput, NotFound, Unusable
from cacheapp.core.progress import Progress, is_cancelled
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores.medium import Medium
from cacheapp.stores.reader import Reader

FOLDER = f"{layout.OWN}/trash"
KEEP = timedelta(days=30)
REMOVED, REPLACED = "removed", "replaced"
SWEPT = "swept"

OnConflict = Callable[[EntryBytes], None]
"""Told of each file that gives way to another under its key."""
_TIME_FORMAT = "%Y%m%dT%H%M%S%fZ"
_BATCH_NAME = re.compile(r"(\d{8}T\d{12}Z)-([a-z]+)").fullmatch


@dataclass(frozen=True, slots=True)
class Batch:
    medium: Medium
    time: datetime
    reason: str

    @property
    def name(self) -> str:
        return f"{self.time.strftime(_TIME_FORMAT)}-{self.reason}"

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.name}"

    @property
    def entries(self) -> int:
        return self.reader().count()

    def reader(self) -> Reader:
        return self.medium.reader(self.folder)


@dataclass(frozen=True, slots=True)
class Restored:
    count: int
    shards: list[str]
    skipped: int
    """Entries left in the trash because the cache holds another file under their key."""
    lifted: int = 0
    """Replies that are gone for good, and have now lost their tombstones."""

    def describe(self) -> str:
        if self.lifted:
            return (
                f"Lifted {counted(self.lifted, 'tombstone')}. Those replies are gone here, and may be copied in again."
            )
        left = f" Left {self.skipped:,} in the trash, since the cache has newer entries under those keys."
        return f"Restored {counted(self.count)}.{left if self.skipped else ''}"


# By cache, the batch that this process puts replaced entries in.
_replacements: dict[str, Batch] = {}


class Trash:
    folder, _frees_in_part = FOLDER, True

    def __init__(self, medium: Medium) -> None:
        self._medium = medium

    def batches(self) -> list[Batch]:
        """Newest first."""
        return [Batch(self._medium, *each) for each in parse_batch_names(self._medium.folders(FOLDER))]

    def new_batch(self, reason: str) -> Batch:
        """Name a new batch. It exists once it has taken an entry."""
        return Batch(self._medium, datetime.now(UTC), reason)

    def take(self, shard: str, keys: Sequence[str], batch: Batch) -> list[str]:
        """Move one shard's entries into a batch. Returns the keys of those that were there."""
        moved = self._medium.move(_names(keys), shard, f"{batch.folder}/{shard}") if keys else []
        return [name.partition(".")[0] for name in moved]

    def keep_replaced(self, key: str) -> None:
        """Keep an entry that is about to be overwritten. A process's replacements share a batch, for up to an hour."""
        batch = _replacements.get(self._medium.root)
        is_recent = batch is not None and datetime.now(UTC) - batch.time <= timedelta(hours=1)
        # A batch holds a key once.
        while not (batch and is_recent and self._medium.copy(_names([key]), key[:2], f"{batch.folder}/{key[:2]}")):
            if not self._medium.info(layout.relative_path(key)):
                return
            self.expire()
            batch, is_recent = self.new_batch(REPLACED), True
            _replacements[self._medium.root] = batch

    def restore(self, name: str | None, progress: Progress, on_conflict: OnConflict = lambda stored: None) -> Restored:
        """Bring back a batch, by default the last removal. Nothing is overwritten."""
        batch, medium, count, skipped = self.find(name), self._medium, 0, 0
        reader, superseded = batch.reader(), Batch(self._medium, batch.time, REPLACED)
        total = reader.count()
        for shard in (shards := reader.shards()):
            if is_cancelled(progress, count + skipped, total):
                break
            folder, names = f"{batch.folder}/{shard}", _names(reader.keys(shard))
            # The entries are safely in the cache before they leave the trash.
            taken = set(names).difference(medium.copy(names, folder, shard))
            left = {name for name in taken if not self._same(f"{folder}/{name}", f"{shard}/{name}")}
            medium.delete([name for name in names if name not in left], folder)
            for stored in reader.read_all(name.partition(".")[0] for name in left):
                on_conflict(stored)
            if left and batch.reason != REPLACED:
                # These must not stand in the way of the next restore.
                medium.move(sorted(left), folder, f"{superseded.folder}/{shard}")
            count, skipped = count + len(names) - len(left), skipped + len(left)
        medium.drop_if_empty(batch.folder)
        return Restored(count, shards, skipped)

    def forget(self, shard: str, keys: Sequence[str], copies: dict[Batch, Reader]) -> set[str]:
        """Delete every copy of one shard's keys for good. Returns the keys that had one."""
        forgotten: set[str] = set()
        for batch, reader in copies.items():
            held = set(keys).intersection(reader.keys(shard))
            self._medium.delete(_names(sorted(held)), f"{batch.folder}/{shard}")
            forgotten |= held
        return forgotten

    def count(self) -> int:
        return sum(batch.entries for batch in self.batches())

    def disk_bytes(self) -> int:
        return self._medium.disk_bytes(self.folder)

    def free(self, batches: Iterable[Batch], size: float) -> int:
        """Delete entries of these batches, in order, until `size` bytes are free. Returns how many."""
        count = 0
        for batch in batches:
            if size <= 0:
                break
            if (whole := self._medium.disk_bytes(batch.folder)) > size and self._frees_in_part:
                count += self._free_part(batch, size)
                self._medium.drop_if_empty(batch.folder)
            else:
                count += batch.entries
                self._medium.delete_folder(batch.folder)
            size -= whole
        return count

    def _free_part(self, batch: Batch, size: float) -> int:
        medium, count = self._medium, 0
        for folder in (f"{batch.folder}/{shard}" for shard in batch.reader().shards()):
            if size <= 0:
                break
            names, whole = list(medium.files(folder)), medium.disk_bytes(folder)
            # Each entry is taken to have an equal share of its folder.
            chosen = names[: math.ceil(len(names) * size / max(whole, 1))]
            medium.delete(chosen, folder)
            count, size = count + len(chosen), size - whole
        return count

    def count_and_hash(self) -> tuple[int, str]:
        """How many entries it holds, and a hash of which, to bind a confirmation to."""
        count, running = 0, hashlib.sha256()
        for batch in self.batches():
            with batch.reader() as reader:
                for key in reader.all_keys():
                    running.update(f"{batch.name}/{key} ".encode())
                    count += 1
        return count, running.hexdigest()

    def require_as_counted(self, selection: str | None) -> None:
        if selection is not None and selection != self.count_and_hash()[1]:
            raise BadInput("The trash has changed since it was counted, so nothing was deleted.", "changed")

    def make_way(self, name: str, on_conflict: OnConflict) -> None:
        """Move the entries that have a batch's keys to the trash, so that restoring it puts its own back."""
        reader, newer = self.find(name).reader(), self.new_batch(REPLACED)
        for shard in reader.shards():
            held = self._medium.reader().held(reader.keys(shard))
            for stored in self._medium.reader().read_all(held):
                on_conflict(stored)
            self.take(shard, held, newer)

    def empty(self) -> int:
        """Whatever else a stranger has put in the trash goes too."""
        entries = self.count()
        self._medium.delete_folder(FOLDER)
        return entries

    def expired(self) -> list[Batch]:
        return [batch for batch in self.batches() if datetime.now(UTC) - batch.time > KEEP]

    def expire(self) -> None:
        for batch in self.expired():
            with suppress(OSError):
                self._medium.delete_folder(batch.folder)

    def find(self, name: str | None) -> Batch:
        batches = self.batches()
        if name is None:
            # What a person removed comes before what a refresh or a limit did.
            batches.sort(key=lambda batch: batch.reason in (REPLACED, SWEPT))
        for batch in batches:
            if name in (None, batch.name):
                return batch
        raise NotFound("The trash is empty." if name is None else f"The trash has no batch {name!r:.60}.")

    def _same(self, one: str, other: str) -> bool:
        """Whether two files are identical, as after an interrupted restore."""
        with suppress(Unusable):
            return self._medium.read(one) == self._medium.read(other)
        return False


def parse_batch_names(names: Iterable[str]) -> Iterator[tuple[datetime, str]]:
    """The time and reason of each name that is a batch's, newest first."""
    for match in filter(None, map(_BATCH_NAME, sorted(names, reverse=True))):
        with suppress(ValueError):
            yield datetime.strptime(match[1], _TIME_FORMAT).replace(tzinfo=UTC), match[2]


def _names(keys: Sequence[str]) -> list[str]:
    return [layout.file_name(key) for key in keys]
