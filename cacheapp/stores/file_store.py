"""What the stores have in common whose files cacheapp looks after: a trash, a size on disk, and signs of change."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from cacheapp.core.progress import Progress, no_progress
from cacheapp.stores.base import Store
from cacheapp.stores.trash import Batch, Restored, Trash, parse_batch_names
from cacheapp.system import os_errors


class DiskUse(NamedTuple):
    """Bytes on the disk. `total` includes the other two, and the records of runs and the like."""

    total: int
    entries: int
    trash: int


class FileStore(Store, ABC):
    @property
    @abstractmethod
    def trash(self) -> Trash: ...

    @abstractmethod
    def disk_use(self) -> DiskUse: ...

    @abstractmethod
    def change_stamp(self) -> object:
        """A cheap value that changes when a file is added or removed, and on a freeze."""

    @abstractmethod
    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        """Bring a batch back. With `replace`, entries that now have its keys go to the trash in its place."""

    def empty_trash(self, selection: str | None = None) -> int:
        """Delete the trash for good. With a `selection` from `Trash.count_and_hash`, only if it is still the same."""
        with self._changing(f"empty the trash of {self.location}"):
            self.trash.require_as_counted(selection)
            count = self.trash.empty()
            self._compact()
        return count

    def expire_trash(self) -> None:
        """Delete the batches that are past their time, where that is allowed."""
        with os_errors.translated(action := f"tidy the trash of {self.location}"):
            if self.can.remove and not self.frozen and self.trash.expired():
                with self._changing(action):
                    self.trash.expire()

    def free_space(self, batches: Sequence[Batch] = (), size: float = 0) -> int:
        """Give the disk what space is unused, and `size` bytes from these batches. Returns how many entries went."""
        with self._changing(f"tidy the trash of {self.location}"):
            count = self.trash.free(batches, size)
            self._compact()
        return count

    def bare_tombstones(self) -> list[Batch]:
        """The removals of which only the tombstones are left, newest first."""
        names = self.tombstones().by_batch.keys() - {batch.name for batch in self.trash.batches()}
        return [Batch(self.medium, *each) for each in parse_batch_names(names)] if self.medium else []

    def why_fallback_never_answers(self) -> str | None:
        return None

    def ignore_fallback(self) -> None:
        """Stop reading the fallback. One that is not trusted must not answer through another cache."""

    @abstractmethod
    def _changing(self, action: str) -> AbstractContextManager[object]:
        """Hold the cache's lock for a change. `action` completes the sentence "Cannot ..."."""

    @abstractmethod
    def _compact(self) -> None:
        """Give up the space that removed entries have left behind."""
