"""Reads another tool's cache."""

import os
from collections.abc import Iterable, Iterator, Mapping

from cacheapp import files
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats.records import Problem, Record, Slot
from cacheapp.formats.tools import TOOLS
from cacheapp.stores import layout
from cacheapp.stores.base import Size
from cacheapp.stores.readers.base import WHOLE
from cacheapp.stores.readers.listed import ListedReader


class ToolReader(ListedReader):
    def __init__(self, root: str, format: str) -> None:
        super().__init__(root)
        self.format = format
        self.folder = os.path.dirname(root) if os.path.isfile(root) else root
        self._container = TOOLS[format].open(root)

    def marks(self) -> dict[str, int | None]:
        return {WHOLE: self._container.mark()}

    def pending(self, keys: Iterable[str]) -> Iterator[Record]:
        """Loaded here, because a database with a live log is copied each time that it is opened."""
        for key in keys:
            if slot := self._slots(key[:2]).get(key):
                if record := self._container.load(slot):
                    yield record
                else:
                    self._container.unfinished = True

    def holds(self, key: str) -> bool:
        return key in self._slots(key[:2])

    def find(self, key: str, hint: Slot | None = None) -> Record | None:
        record = self._container.load(hint) if hint else None
        return record if hint and record and record.stamp == hint.stamp else super().find(key)

    @property
    def problems(self) -> Mapping[str, Problem]:
        self.shards()
        return self._container.problems

    @property
    def unfinished(self) -> bool:
        self.shards()
        return self._container.unfinished

    def size(self) -> Size:
        sizes = [record.size for record in self.records()]
        return Size(len(sizes), sum(sizes))

    def file_sha256(self, path: str) -> str | None:
        return files.sha256(os.path.join(self.folder, path))

    def checksums(self, progress: Progress = no_progress) -> Iterator[bytes]:
        """Of the container's files, since those are what its tool loads."""
        for path in sorted(set(self._container.files())):
            if sha256 := self.file_sha256(path):
                yield layout.checksum_line(path, sha256)

    def close(self) -> None:
        self._container.close()

    def _list(self) -> Iterator[Slot]:
        return self._container.slots()
