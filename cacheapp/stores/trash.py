"""A cache's trash: removed and replaced entries, by batch, laid out as the cache is.

Every method that changes it expects the caller to hold the cache's lock.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cacheapp import files
from cacheapp.core.errors import NotFound
from cacheapp.stores import layout

KEEP = timedelta(days=30)
REPLACED = "replaced"

_TIME_FORMAT = "%Y%m%dT%H%M%S%fZ"
_BATCH_NAME = re.compile(r"(\d{8}T\d{12}Z)-([a-z]+)").fullmatch


@dataclass(frozen=True, slots=True)
class Batch:
    name: str
    time: datetime
    reason: str
    path: str

    @property
    def entries(self) -> int:
        return layout.count(self.path)


@dataclass(frozen=True, slots=True)
class Restored:
    keys: list[str]
    skipped: int
    """Entries left in the trash because the cache holds a file under their key."""


class Trash:
    def __init__(self, root: str) -> None:
        self.root = root
        self.path = os.path.join(root, layout.OWN, "trash")
        self._replacements: Batch | None = None

    def batches(self) -> list[Batch]:
        """Newest first."""
        if not files.is_folder(os.path.dirname(self.path)):
            return []
        found = []
        for child in files.children(self.path):
            if (match := _BATCH_NAME(child.name)) and files.is_folder(child.path):
                with suppress(ValueError):
                    time = datetime.strptime(match[1], _TIME_FORMAT).replace(tzinfo=UTC)
                    found.append(Batch(child.name, time, match[2], child.path))
        return sorted(found, key=lambda batch: batch.name, reverse=True)

    def take(self, keys: Iterable[str], reason: str) -> tuple[list[str], Batch]:
        """Move entries into one new batch. Returns the keys of those that were there."""
        batch, moved = self._new_batch(reason), []
        folders: dict[str, str] = {}
        for key in keys:
            if key[:2] not in folders:
                folders[key[:2]] = self._folder(batch, key)
            with suppress(FileNotFoundError):
                os.rename(layout.entry_path(self.root, key), layout.entry_path(batch.path, key))
                moved.append(key)
        for shard, folder in folders.items():
            files.sync_folder(folder)
            files.sync_folder(os.path.join(self.root, shard))
        return moved, batch

    def keep_replaced(self, key: str) -> None:
        """Keep an entry that is about to be overwritten. One run's replacements share a batch."""
        batch = self._replacements
        if (
            batch is None
            or datetime.now(UTC) - batch.time > timedelta(hours=1)
            or files.status(layout.entry_path(batch.path, key))
        ):
            self.expire()
            batch = self._replacements = self._new_batch(REPLACED)
        folder = self._folder(batch, key)
        files.place(layout.entry_path(self.root, key), layout.entry_path(batch.path, key))
        files.sync_folder(folder)

    def restore(self, name: str | None = None) -> Restored:
        """Bring back a batch, by default the last removal. Nothing is overwritten."""
        batch = self._find(name)
        restored, skipped = [], 0
        for shard in layout.shards(batch.path):
            folder = files.make_folder(self.root, shard)
            placed = []
            for key in layout.shard_keys(batch.path, shard):
                if files.place(layout.entry_path(batch.path, key), layout.entry_path(self.root, key)):
                    placed.append(key)
                else:
                    skipped += 1
            # The entries must be safely in the cache before they leave the trash.
            files.sync_folder(folder)
            _unlink(batch.path, placed)
            restored += placed
        self._drop_if_empty(batch)
        if skipped and batch.reason != REPLACED:
            # What is left has been superseded, and must not stand in the way of the next restore.
            os.rename(batch.path, batch.path.removesuffix(batch.reason) + REPLACED)
        return Restored(restored, skipped)

    def forget(self, keys: Collection[str]) -> set[str]:
        """Delete every copy of these keys for good. Returns the keys that had one."""
        wanted, forgotten = set(keys), set()
        for batch in self.batches():
            held = [key for key in layout.all_keys(batch.path) if key in wanted]
            _unlink(batch.path, held)
            self._drop_if_empty(batch)
            forgotten.update(held)
        return forgotten

    def count(self) -> int:
        return sum(batch.entries for batch in self.batches())

    def empty(self) -> int:
        """Whatever else a stranger has put in the trash goes too."""
        entries = self.count()
        if files.is_folder(os.path.dirname(self.path)) and files.is_folder(self.path):
            shutil.rmtree(self.path)
        return entries

    def expired(self) -> list[Batch]:
        return [batch for batch in self.batches() if datetime.now(UTC) - batch.time > KEEP]

    def expire(self) -> None:
        for batch in self.expired():
            shutil.rmtree(batch.path, ignore_errors=True)

    def _find(self, name: str | None) -> Batch:
        batches = self.batches()
        if name is None:
            batches.sort(key=lambda batch: batch.reason == REPLACED)
        for batch in batches:
            if name in (None, batch.name):
                return batch
        raise NotFound("The trash is empty." if name is None else f"The trash has no batch {name!r:.60}.")

    def _new_batch(self, reason: str) -> Batch:
        now = datetime.now(UTC)
        name = f"{now.strftime(_TIME_FORMAT)}-{reason}"
        return Batch(name, now, reason, os.path.join(self.path, name))

    def _folder(self, batch: Batch, key: str) -> str:
        return files.make_folder(self.root, layout.OWN, "trash", batch.name, key[:2])

    def _drop_if_empty(self, batch: Batch) -> None:
        for folder in [*(os.path.join(batch.path, shard) for shard in layout.shards(batch.path)), batch.path]:
            with suppress(OSError):
                os.rmdir(folder)


def _unlink(root: str, keys: Iterable[str]) -> None:
    for key in keys:
        with suppress(FileNotFoundError):
            os.unlink(layout.entry_path(root, key))
