"""Lists and reads another tool's cache, or a batch in its trash."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping

from cacheapp.core import secrets
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes, EntryRef, Format, MovableEntry, Problem
from cacheapp.stores.reader import WHOLE, ListedReader, Size
from cacheapp.system import disks, files


class ToolReader(ListedReader):
    def __init__(self, root: str, format: Format) -> None:
        super().__init__(root)
        assert format.open is not None
        self.format, self._container = format, format.open(root)
        self.folder = os.path.dirname(root) if os.path.isfile(root) else root
        self._listing: list[MovableEntry] | None = None

    def change_stamps(self) -> dict[str, int | None]:
        return {WHOLE: self._container.change_stamp()}

    def pending(self, keys: Iterable[str]) -> Iterator[EntryBytes]:
        """Loaded here, because a database with a live log is copied each time that it is opened."""
        for key in keys:
            if slot := self._slots(key[:2]).get(key):
                if stored := self._container.load(slot):
                    yield stored
                else:
                    self._container.unfinished = True

    def holds(self, key: str) -> bool:
        return key in self._slots(key[:2])

    def find(self, key: str, hint: EntryRef | None = None) -> EntryBytes | None:
        stored = self._container.load(hint) if hint else None
        return stored if hint and stored and stored.stamp == hint.stamp else super().find(key)

    @property
    def problems(self) -> Mapping[str, Problem]:
        self.shards()
        return self._container.problems

    @property
    def unfinished(self) -> bool:
        self.shards()
        return self._container.unfinished

    def select(self, keys: Collection[str] | None, requests: Collection[str] | None = None) -> list[MovableEntry]:
        """Entries to move: those under `keys` or for `requests`, or all if both are None. Call this first.

        An entry brings along the others for its request, since the tool would answer with those.
        """
        listing = self._listing = list(self._container.movables())
        if keys is not None or requests is not None:
            keys = set(keys or ())
            places = {slot.place for key in sorted(keys) if (slot := self._slots(key[:2]).get(key))}
            requests = {slot.request for slot in listing if slot.key in keys}.union(requests or ())
            listing = [slot for slot in listing if slot.request in requests or slot.place in places]
        # A second entry under one key is shown under a key of its own.
        shards = {slot.key[:2] for slot in listing}
        shown = {slot.place: slot.key for shard in shards for slot in self._slots(shard).values()}
        return [slot._replace(key=shown[slot.place]) for slot in listing]

    def unread(self) -> list[str]:
        """Say which files could not be listed, and so keep whatever they hold."""
        return [
            secrets.mask(f"{os.path.join(self.folder, path)!r} cannot be read in full, and is as it was.")
            for path in self.problems
        ]

    def size(self) -> Size:
        sizes = [stored.size for stored in self.read_all()]
        return Size(len(sizes), sum(sizes))

    def disk_bytes(self) -> int:
        return sum(disks.disk_bytes(os.path.join(self.folder, path)) for path in set(self._container.files()))

    def file_sha256(self, path: str) -> str | None:
        return files.sha256(os.path.join(self.folder, path))

    def checksums(self, progress: Progress = no_progress) -> Iterator[bytes]:
        """The checksums of the container's files, since those are what its tool loads."""
        for path in sorted(set(self._container.files())):
            if sha256 := self.file_sha256(path):
                yield layout.checksum_line(path, sha256)

    def close(self) -> None:
        self._container.close()

    def _list(self) -> Iterator[EntryRef]:
        return self._container.slots() if self._listing is None else (EntryRef(*each[:3]) for each in self._listing)
