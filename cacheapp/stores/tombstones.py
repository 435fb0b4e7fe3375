"""Tombstones: the replies that someone removed, which no copy from elsewhere may put back.

Each removal leaves one file, named as its batch in the trash is. A line is a key, a dot and the start of a reply's
hash. After a purge there is also a line with the bare key, under which no request is kept again, and one with
the hash of each argument that it took out of the commands of runs.
"""

import hashlib
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import Unusable
from cacheapp.core.keys import KEY_PATTERN
from cacheapp.core.keyset import KeySet
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import layout
from cacheapp.stores.medium import Medium
from cacheapp.stores.trash import parse_batch_names
from cacheapp.stores.versions import HASH_DIGITS

PURGED = "purged"
_LINE = re.compile(rf"(?:{KEY_PATTERN})(?:\.[0-9a-f]{{{HASH_DIGITS}}})?").fullmatch
_MAX_BYTES = 256 * MIB


def line_for(entry: Entry) -> str:
    return f"{entry.key}.{entry.reply_hash[:HASH_DIGITS]}"


def line_for_argument(word: str) -> str:
    return hashlib.sha256(f"argument {word}".encode(errors="replace")).hexdigest()


@dataclass(frozen=True, slots=True)
class Tombstones:
    by_batch: Mapping[str, KeySet] = field(default_factory=dict)

    @classmethod
    def of(cls, lines: Mapping[str, Iterable[str]]) -> "Tombstones":
        """From a stranger's word."""
        return cls(
            {name: KeySet(filter(_LINE, each)) for name, each in lines.items() if any(parse_batch_names([name]))}
        )

    def removed_at(self, entry: Entry, *, purged_only: bool = False) -> float | None:
        """When this very reply was last removed. None if it has no tombstone."""
        line = line_for(entry) if self.by_batch else ""
        removals = parse_batch_names(name for name, lines in self.by_batch.items() if line in lines)
        return next((when.timestamp() for when, reason in removals if reason == PURGED or not purged_only), None)

    def bars_request(self, key: str) -> bool:
        return any(key in lines for lines in self.by_batch.values())

    def bars_argument(self, word: str) -> bool:
        return bool(self.by_batch) and self.bars_request(line_for_argument(word))

    def keys(self) -> KeySet:
        return KeySet(line.partition(".")[0] for lines in self.by_batch.values() for line in lines)


NONE = Tombstones()
_read: BoundedMemo[object, KeySet] = BoundedMemo(256 * MIB)
_listed: dict[str, tuple[int, Tombstones]] = {}


def read(medium: Medium) -> Tombstones:
    """Every write asks, so on a disk this costs one `stat` while nothing changes."""
    folder = medium.info(layout.TOMBSTONES) if medium.is_on_disk else None
    if medium.is_on_disk and not folder:
        return NONE
    if folder and (known := _listed.get(medium.root)) and known[0] == folder.stamp:
        return known[1]
    found = {}
    for name, info in medium.files(layout.TOMBSTONES).items():
        if (lines := _read.get(version := (medium.root, name, info.stamp))) is None and any(parse_batch_names([name])):
            with suppress(Unusable):
                if file := medium.open(f"{layout.TOMBSTONES}/{name}", _MAX_BYTES):
                    with file:
                        texts = (line.decode("latin-1").strip() for line in iter(lambda: file.readline(200), b""))
                        _read.put(version, lines := KeySet(filter(_LINE, texts)), info.size)
        if lines is not None:
            found[name] = lines
    # A second change within one tick of the file system's clock leaves the stamp as it was.
    if folder and time.time() - folder.modified > 2:
        _listed[medium.root] = folder.stamp, Tombstones(found)
    return Tombstones(found)


def add(medium: Medium, batch: str, lines: Iterable[str]) -> None:
    if kept := KeySet(lines):
        with medium.staged(f"{layout.TOMBSTONES}/{batch}", (f"{line}\n".encode() for line in kept)) as staged:
            staged.replace()


def lift(medium: Medium, batch: str) -> int:
    """Returns how many replies may be copied in again."""
    if (lines := read(medium).by_batch.get(batch)) is None:
        return 0
    medium.delete([batch], layout.TOMBSTONES)
    medium.drop_if_empty(layout.TOMBSTONES)
    return max(1, sum("." in line for line in lines))
