"""Reads a harnessr cache in a bucket."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_ARCHIVE_BYTES
from cacheapp.formats.records import Record, Slot
from cacheapp.stores import layout, media
from cacheapp.stores.base import Size
from cacheapp.stores.media.base import AT_ONCE, Info, those_where
from cacheapp.stores.readers.base import WHOLE
from cacheapp.stores.readers.listed import ListedReader


class BucketReader(ListedReader):
    # Each listing is billed.
    pause = 5.0

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._bucket = media.bucket_at(root)

    def marks(self) -> dict[str, int | None]:
        """Nothing short of a listing shows that a bucket has changed."""
        return {WHOLE: time.time_ns()}

    def all_keys(self) -> Iterator[str]:
        return (key for key, _ in self._entries())

    def pending(self, keys: Iterable[str]) -> Iterator[Record]:
        wanted = iter(keys)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while batch := list(islice(wanted, AT_ONCE)):
                yield from filter(None, pool.map(self.find, batch))

    def find(self, key: str, hint: Slot | None = None) -> Record | None:
        path, data, problem = layout.relative_path(key), None, None
        try:
            data, info = self._bucket.read_with_info(path) or (None, None)
        except Unusable as error:
            problem, info = (error.code, str(error)), self._bucket.info(path)
        return info and Record(self.format, key, path, info.stamp, info.size, data, problem, time=info.modified)

    def holds(self, key: str) -> bool:
        return self._bucket.info(layout.relative_path(key)) is not None

    def held(self, keys: Sequence[str]) -> list[str]:
        return those_where(self.holds, keys)

    def size(self) -> Size:
        entries = total = 0
        for _, info in self._entries():
            entries, total = entries + 1, total + info.size
        return Size(entries, total)

    def file_sha256(self, path: str) -> str | None:
        with suppress(Unusable):
            if file := self._bucket.open(path, MAX_ARCHIVE_BYTES):
                with file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    def _entries(self) -> Iterator[tuple[str, Info]]:
        for path, info in self._bucket.walk():
            shard, _, name = path.partition("/")
            if key := layout.key_of(shard, name):
                yield key, info

    def _list(self) -> Iterator[Slot]:
        return (Slot(key, info.stamp, "") for key, info in self._entries())
