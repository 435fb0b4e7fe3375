"""Another tool's cache, which can be listed and watched and never changed."""

import os
from collections.abc import Iterable, Iterator, Mapping

from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import layout
from cacheapp.formats.records import Format, Problem, Record, Slot
from cacheapp.stores import locations
from cacheapp.stores.base import Capabilities, Store
from cacheapp.stores.reader import WHOLE, ListedReader, Reader, Size
from cacheapp.system import files


class ToolStore(Store):
    can = Capabilities(list=True, watch=True)

    def __init__(self, root: str, format: Format) -> None:
        super().__init__(root)
        self.format = format
        self.refusal = f"{format.title}'s cache, which cacheapp reads and never changes"

    def reader(self) -> Reader:
        self.require_present()
        return ToolReader(self.location, self.format)

    def marks(self) -> object:
        with self.reader() as reader:
            return reader.marks()

    def why_missing(self) -> str | None:
        root = self.location
        return locations.why_missing(root, self.folder_id or "", lambda: os.path.isdir(root) and not os.listdir(root))


class ToolReader(ListedReader):
    def __init__(self, root: str, format: Format) -> None:
        super().__init__(root)
        assert format.open is not None
        self.format, self._container = format, format.open(root)
        self.folder = os.path.dirname(root) if os.path.isfile(root) else root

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
        """The checksums of the container's files, since those are what its tool loads."""
        for path in sorted(set(self._container.files())):
            if sha256 := self.file_sha256(path):
                yield layout.checksum_line(path, sha256)

    def close(self) -> None:
        self._container.close()

    def _list(self) -> Iterator[Slot]:
        return self._container.slots()
