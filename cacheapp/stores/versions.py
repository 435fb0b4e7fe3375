"""Earlier versions: replies that are no longer, or never were, the entry under their key.

A run's record names its replies by hash, and finds them here. No look-up reads them, and they are not trash.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, Self

from cacheapp.core.errors import Unusable
from cacheapp.core.keys import KEY_PATTERN
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores.medium import Info, Medium

HASH_DIGITS = 16
"""Of a reply's hash, in a file's name and in the index. All 64 would make a path too long for Windows."""
_NAME = re.compile(rf"({KEY_PATTERN})\.([0-9a-f]{{{HASH_DIGITS}}})\.rds").fullmatch


class HeldReply(NamedTuple):
    """A reply that a cache holds, with its file."""

    entry: Entry
    stored: EntryBytes

    @classmethod
    def read(cls, stored: EntryBytes | None) -> Self | None:
        """None for a file that holds no entry."""
        entry = harnessr.FORMAT.entry_or_none(stored)
        return cls(entry, stored) if entry and stored else None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        data = harnessr.encode(entry)
        return cls(entry, EntryBytes(harnessr.FORMAT.name, entry.key, path_of(entry.ref), 0, len(data), data))

    @property
    def is_current(self) -> bool:
        return not self.stored.path.startswith(layout.OWN)


class VersionFile(NamedTuple):
    key: str
    path: str
    info: Info


def path_of(ref: ReplyRef) -> str:
    return f"{layout.VERSIONS}/{ref.key[:2]}/{ref.key}.{ref.reply[:HASH_DIGITS]}.rds"


class Versions:
    """A failure is `OSError` or `Unavailable`."""

    def __init__(self, medium: Medium) -> None:
        self._medium = medium

    def keep(self, entry: Entry, data: bytes) -> bool:
        """Keep an entry's file. Returns false if that reply is kept already."""
        with self._medium.staged(path_of(entry.ref), [data]) as staged:
            return staged.place()

    def keep_for_runs(self, stored: EntryBytes | None) -> None:
        """Keep a file that is losing its place, in case a run names it. `runs.upkeep` drops it if none does."""
        has_runs = not self._medium.is_on_disk or self._medium.info(layout.RUNS)
        if has_runs and (held := HeldReply.read(stored)) and (held.entry.reply.ok or held.entry.as_seen):
            self.keep(held.entry, held.stored.data or b"")

    def listed(self, keys: Collection[str] | None = None) -> Iterator[VersionFile]:
        """All versions, or those under some keys, by path."""
        for shard in sorted(filter(layout.is_shard, self._medium.folders(layout.VERSIONS))):
            yield from (file for file in self._in_shard(shard) if keys is None or file.key in keys)

    def under(self, key: str) -> list[VersionFile]:
        return self._in_shard(key[:2], f"{key}.")

    def load(self, key: str, path: str) -> EntryBytes | None:
        try:
            data = self._medium.read(path)
        except Unusable as error:
            return EntryBytes(harnessr.FORMAT.name, key, path, 0, 0, None, (error.code, str(error)))
        return None if data is None else EntryBytes(harnessr.FORMAT.name, key, path, 0, len(data), data)

    def delete(self, paths: Iterable[str]) -> None:
        for folder, group in groupby(sorted(paths), lambda path: path.rpartition("/")[0]):
            self._medium.delete([path.rpartition("/")[2] for path in group], folder)
        self._medium.drop_if_empty(layout.VERSIONS)

    def read_all(self) -> Iterator[EntryBytes]:
        return filter(None, (self.load(each.key, each.path) for each in self.listed()))

    def _in_shard(self, shard: str, prefix: str = "") -> list[VersionFile]:
        folder = f"{layout.VERSIONS}/{shard}"
        found = sorted(self._medium.files(folder, prefix).items())
        named = ((_NAME(name), info) for name, info in found if name[:2] == shard and not info.is_folder)
        return [VersionFile(match[1], f"{folder}/{match[0]}", info) for match, info in named if match]
