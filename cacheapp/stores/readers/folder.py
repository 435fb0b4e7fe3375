"""Reads a harnessr cache in a folder, always as it is now."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from cacheapp import files
from cacheapp.core.errors import Unusable
from cacheapp.formats import harnessr
from cacheapp.formats.records import Record, moment
from cacheapp.stores import layout
from cacheapp.stores.base import Size
from cacheapp.stores.media.disk import Disk
from cacheapp.stores.readers.base import Reader


class EntryFile(NamedTuple):
    """Whoever makes one has checked that its shard is a real folder."""

    root: str
    key: str

    def load(self) -> Record | None:
        path, data, problem = layout.entry_path(self.root, self.key), None, None
        try:
            data, status = files.read_with_status(path) or (None, None)
        except Unusable as error:
            problem, status = (error.code, str(error)), files.status(path)
        except OSError as error:
            problem, status = ("uninspectable", f"It cannot be read: {error.strerror}."), files.status(path)
        if status is None:
            return None
        facts = layout.relative_path(self.key), files.stamp(status), status.st_size
        return Record(harnessr.NAME, self.key, *facts, data, problem, time=moment(status.st_mtime))


class FolderReader(Reader):
    def marks(self) -> dict[str, int | None]:
        """Adding, removing or renaming a file changes its folder's time."""
        return {shard: files.stamp_of(f"{self.root}{os.sep}{shard}") for shard in layout.SHARDS}

    def shards(self) -> list[str]:
        return layout.shards(self.root)

    def keys(self, shard: str) -> list[str]:
        return sorted(layout.entry_files(self.root, shard))

    def stamps(self, shard: str) -> dict[str, int | None]:
        return {key: files.stamp_of(file.path) for key, file in layout.entry_files(self.root, shard).items()}

    def pending(self, keys: Iterable[str]) -> Iterator[EntryFile]:
        return (EntryFile(self.root, key) for key in keys)

    def holds(self, key: str) -> bool:
        found = Disk(self.root).info(layout.relative_path(key))
        return found is not None and not found.is_folder

    def is_current(self, key: str, stamp: int) -> bool:
        return files.stamp_of(layout.entry_path(self.root, key)) == stamp

    def is_back(self, key: str) -> bool:
        return self.holds(key)

    def size(self) -> Size:
        entries = total = 0
        for shard in self.shards():
            for file in layout.entry_files(self.root, shard).values():
                with suppress(FileNotFoundError):
                    total += file.stat(follow_symlinks=False).st_size
                    entries += 1
        return Size(entries, total)

    def file_sha256(self, path: str) -> str | None:
        return files.sha256(os.path.join(self.root, path))
