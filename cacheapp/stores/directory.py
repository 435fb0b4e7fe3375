"""A cache in harnessr's directory layout, which other programs may change while we use it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cacheapp import files
from cacheapp.core import keys
from cacheapp.core.errors import BadInput, Frozen, Unavailable, Unusable
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.stores import layout, sums, usage
from cacheapp.stores.base import Size, Written, admit, look_up
from cacheapp.stores.lock import locked
from cacheapp.stores.trash import Restored, Trash


@dataclass(frozen=True, slots=True)
class Removed:
    keys: list[str]
    batch: str | None = None
    """The trash batch that holds them. None if they were purged."""


class _RecentEntries:
    """Entries by the bytes of their file. Every look-up reads the file, so none can be stale."""

    _BUDGET = 32 * MIB
    _OVERHEAD = 1024

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._weight = 0

    def decode(self, key: str, data: bytes) -> Entry:
        entry = self._entries.get(data)
        if entry is not None and entry.key == key:
            return entry
        entry = harnessr.decode(key, data).entry
        # A prompt is left out because a caller could change it, and it has no simple weight.
        if entry.prompt is None:
            reply = entry.reply
            labels = (reply.model, reply.finish_reason, reply.served_model, reply.response_id, reply.fingerprint)
            texts = (
                reply.text,
                reply.raw.body if reply.raw else None,
                reply.usage.provenance,
                entry.stored_by,
                *labels,
            )
            self._weight += self._OVERHEAD + len(data) + 2 * sum(map(len, filter(None, texts)))
            if self._weight > self._BUDGET:
                self._entries, self._weight = {}, 0
            else:
                self._entries[data] = entry
        return entry


_recent = _RecentEntries()


def read_file(root: str, key: str) -> bytes | None:
    """An entry file's bytes, None if there is none, or `Unusable`."""
    try:
        shard = files.status(f"{root}{os.sep}{key[:2]}")
        if shard is None:
            return None
        if files.is_link(shard):
            raise Unusable("Its folder is a link, which cacheapp never follows.", "symlink")
        return files.read(layout.entry_path(root, key))
    except OSError as error:
        raise files.failure(error, f"read from {root}") from error


class DirectoryStore:
    def __init__(self, root: str, fallback: str | None = None) -> None:
        """`root` and `fallback` are resolved paths. Nothing is made until the first write."""
        self.root = root
        self.fallback = fallback or layout.usual_fallback(root)
        self.trash = Trash(root)
        self._places = [self.read] if self.fallback is None else [self.read, self._read_fallback]

    def __reduce__(self) -> tuple[object, ...]:
        return DirectoryStore, (self.root, self.fallback)

    def ignore_fallback(self) -> None:
        """For one that is not trusted: it must not answer through another cache."""
        self._places = [self.read]

    @property
    def frozen(self) -> bool:
        with files.explained(f"read {self.root}"):
            return sums.is_frozen(self.root)

    def holds(self, key: str) -> bool:
        """Whether an entry file is there, usable or not."""
        found = files.status(layout.entry_path(self.root, key))
        return bool(found and not stat.S_ISDIR(found.st_mode) and files.is_folder(f"{self.root}/{key[:2]}"))

    def read(self, key: str) -> Entry | None:
        data = read_file(self.root, key)
        return None if data is None else _recent.decode(key, data)

    def lookup(self, key: str, legacy_key: str | None = None, *, expect_json: bool = False) -> Entry | None:
        return look_up(self._places, key, legacy_key, expect_json=expect_json)

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False) -> Written:
        keys.current_key(entry.key)
        self.refuse_if_frozen()
        entry = admit(entry, expect_json=expect_json)
        return self.put_file(entry, harnessr.encode(entry), replace=replace, expect_json=expect_json)

    def put_file(self, entry: Entry, data: bytes, *, replace: bool = False, expect_json: bool = False) -> Written:
        """Write `data`, the file for `entry`, unless a usable entry is there and is not to be replaced."""
        key, target = entry.key, layout.entry_path(self.root, entry.key)

        def earlier() -> Entry | None:
            return None if replace else look_up([self.read], key, None, expect_json=expect_json)

        self.refuse_if_frozen()
        if winner := earlier():
            return Written(winner, stored=False)
        with files.explained(f"write to {self.root}"):
            if not os.path.isdir(self.root):
                os.makedirs(self.root, exist_ok=True)
                files.sync_folder(os.path.dirname(self.root))
            folder = files.make_folder(self.root, key[:2])
            with files.staged(target, [data]) as staged, self._changing():
                taken = not files.place(staged, target)
                if taken:
                    if winner := earlier():
                        return Written(winner, stored=False)
                    if files.is_folder(target):
                        raise Unavailable(f"{target} is a folder, not an entry. Move it away.", "read-only")
                    self.trash.keep_replaced(key)
                    os.replace(staged, target)
            files.sync_folder(folder)
        return Written(entry, stored=True, replaced=taken)

    def delete(self, key: str) -> bool:
        return bool(self.remove([keys.any_key(key)]).keys)

    def clear(self) -> int:
        return len(self.remove_all().keys)

    def remove_all(self, *, purge: bool = False) -> Removed:
        removed = self.remove(None, purge=purge, reason="cleared")
        with suppress(OSError):
            usage.mark_cleared(self.root)
        return removed

    def remove(self, chosen: Iterable[str] | None, *, purge: bool = False, reason: str = "removed") -> Removed:
        """Move the chosen entries, or all of them, to the trash. `purge` deletes them and their old copies."""
        wanted = None if chosen is None else [keys.any_key(key) for key in dict.fromkeys(chosen)]
        self.refuse_if_frozen()
        if not os.path.isdir(self.root):
            return Removed([])
        with files.explained(f"remove entries from {self.root}"), self._changing():
            self.trash.expire()
            present = layout.all_keys(self.root) if wanted is None else filter(self.holds, wanted)
            if not purge:
                moved, batch = self.trash.take(present, reason)
                return Removed(moved, batch.name if moved else None)
            gone = list(present)
            for key in gone:
                with suppress(FileNotFoundError):
                    os.unlink(layout.entry_path(self.root, key))
            for shard in {key[:2] for key in gone}:
                files.sync_folder(os.path.join(self.root, shard))
            return Removed(sorted(self.trash.forget(wanted or gone).union(gone)))

    def restore(self, batch: str | None = None) -> Restored:
        with files.explained(f"restore entries in {self.root}"), self._changing():
            return self.trash.restore(batch)

    def empty_trash(self) -> int:
        with files.explained(f"empty the trash of {self.root}"), self._changing():
            return self.trash.empty()

    def expire_trash(self) -> None:
        with files.explained(f"tidy the trash of {self.root}"):
            if not self.frozen and self.trash.expired():
                with self._changing():
                    self.trash.expire()

    def freeze(self) -> str:
        """Returns the digest. A frozen cache keeps its list, since a new one would hide any drift."""
        with files.explained(f"freeze {self.root}"):
            with suppress(Frozen), self._changing():
                target = sums.path(self.root)
                with files.staged(target, sums.current_lines(self.root)) as staged:
                    os.replace(staged, target)
                files.sync_folder(os.path.dirname(target))
            digest = sums.frozen_digest(self.root)
        if digest is None:
            raise BadInput(f"{sums.path(self.root)} cannot be read. Unfreeze the cache, then freeze it again.")
        return digest

    def unfreeze(self) -> None:
        if self.frozen:
            with files.explained(f"unfreeze {self.root}"), locked(self.root), suppress(FileNotFoundError):
                os.unlink(sums.path(self.root))
                files.sync_folder(os.path.dirname(sums.path(self.root)))

    def count(self) -> int:
        with files.explained(f"read {self.root}"):
            return layout.count(self.root)

    def size(self) -> Size:
        entries = total = 0
        with files.explained(f"read {self.root}"):
            for shard in layout.shards(self.root):
                for file in layout.entry_files(self.root, shard).values():
                    with suppress(FileNotFoundError):
                        total += file.stat(follow_symlinks=False).st_size
                        entries += 1
        return Size(entries, total)

    def refuse_if_frozen(self) -> None:
        if self.frozen:
            raise Frozen("The cache is frozen, so nothing is stored or removed. Unfreeze it to change it.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        # The first check leaves no lock file in a frozen cache; the second closes the race with a freeze.
        self.refuse_if_frozen()
        with locked(self.root):
            self.refuse_if_frozen()
            yield

    def _read_fallback(self, key: str) -> Entry | None:
        data = read_file(self.fallback, key) if self.fallback else None
        return None if data is None else _recent.decode(key, data)
