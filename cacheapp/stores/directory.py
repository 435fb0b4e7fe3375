"""A cache in harnessr's directory layout, which other programs may change while we use it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from cacheapp import files
from cacheapp.core import keys
from cacheapp.core.errors import BadInput, Frozen, Unavailable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.stores import layout, media, recent, sums, usage
from cacheapp.stores.base import Read, Size, Written, admit, look_up
from cacheapp.stores.media.base import Medium
from cacheapp.stores.readers import open_reader
from cacheapp.stores.trash import Restored, Trash


@dataclass(frozen=True, slots=True)
class Removed:
    count: int
    keys: list[str]
    """Left empty by a clear, which may remove millions."""
    batch: str | None = None
    """The trash batch that holds them. None if they were purged."""


class DirectoryStore:
    def __init__(self, root: str, fallback: str | None = None) -> None:
        """`root` and `fallback` are resolved paths. Nothing is made until the first write."""
        self.root = root
        self.fallback = fallback or layout.usual_fallback(root)
        self._medium = media.at(root)
        self.trash = Trash(self._medium)
        self._places: list[Read] = [partial(_read, media.at(place)) for place in (root, self.fallback) if place]

    def __reduce__(self) -> tuple[object, ...]:
        return DirectoryStore, (self.root, self.fallback)

    def ignore_fallback(self) -> None:
        """For one that is not trusted: it must not answer through another cache."""
        self._places = self._places[:1]

    @property
    def frozen(self) -> bool:
        with files.explained(f"read {self.root}"):
            return sums.is_frozen(self.root)

    def holds(self, key: str) -> bool:
        """Whether an entry file is there, usable or not."""
        return open_reader(self.root).holds(key)

    def read(self, key: str) -> Entry | None:
        return _read(self._medium, key)

    def lookup(self, key: str, legacy_key: str | None = None, *, expect_json: bool = False) -> Entry | None:
        return look_up(self._places, key, legacy_key, expect_json=expect_json)

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False) -> Written:
        keys.current_key(entry.key)
        self.refuse_if_frozen()
        entry = admit(entry, expect_json=expect_json)
        return self.put_file(entry, harnessr.encode(entry), replace=replace, expect_json=expect_json)

    def put_file(self, entry: Entry, data: bytes, *, replace: bool = False, expect_json: bool = False) -> Written:
        """Write `data`, the file for `entry`, unless a usable entry is there and is not to be replaced.

        The caller has refused a frozen cache, so that no folder is made in one.
        """
        key, path = entry.key, layout.relative_path(entry.key)

        def earlier() -> Entry | None:
            return None if replace else look_up([self.read], key, None, expect_json=expect_json)

        def commit() -> Written:
            # Checking under the lock closes the race with a freeze.
            self.refuse_if_frozen()
            if staged.place():
                return Written(entry, stored=True)
            if winner := earlier():
                return Written(winner, stored=False)
            if (found := self._medium.info(path)) and found.is_folder:
                raise Unavailable(f"{self.root}/{path} is a folder, not an entry. Move it away.", "read-only")
            old = look_up([self.read], key, None, expect_json=False) if entry.reply.raw else None
            is_new = not _only_adds_a_tail(entry, old)
            if is_new:
                self.trash.keep_replaced(key)
            staged.replace()
            return Written(entry, stored=is_new, replaced=is_new)

        if winner := earlier():
            return Written(winner, stored=False)
        with files.explained(f"write to {self.root}"), self._medium.staged(path, [data]) as staged:
            return self._medium.briefly(commit)

    def delete(self, key: str) -> bool:
        return bool(self.remove([keys.any_key(key)]).count)

    def clear(self) -> int:
        return self.remove_all().count

    def remove_all(self, *, purge: bool = False, progress: Progress = no_progress) -> Removed:
        removed = self.remove(None, purge=purge, reason="cleared", progress=progress)
        with suppress(OSError):
            usage.mark_cleared(self.root)
        return removed

    def remove(
        self,
        chosen: Iterable[str] | None,
        *,
        purge: bool = False,
        reason: str = "removed",
        progress: Progress = no_progress,
    ) -> Removed:
        """Move the chosen entries, or all of them, to the trash. `purge` deletes them and their old copies."""
        wanted = None if chosen is None else sorted({keys.any_key(key) for key in chosen})
        self.refuse_if_frozen()
        if not self._medium.exists():
            return Removed(0, [])
        with files.explained(f"remove entries from {self.root}"), self._changing():
            self.trash.expire()
            reader, batch = open_reader(self.root), self.trash.new_batch(reason)
            copies = {each: each.reader() for each in self.trash.batches()} if purge else {}
            count, total, listed = 0, reader.count() if wanted is None else len(wanted), []
            for shard, group in groupby(reader.all_keys() if wanted is None else wanted, lambda key: key[:2]):
                # Where there is no lock, a freeze can come in between.
                self.refuse_if_frozen()
                named = list(group)
                gone = named if wanted is None else reader.held(named)
                if purge:
                    # The copies go first: after an interruption, the entry itself says what is left to do.
                    forgotten = self.trash.forget(shard, named, copies)
                    self._medium.delete([layout.file_name(key) for key in gone], shard)
                    gone = sorted(forgotten.union(gone))
                else:
                    gone = self.trash.take(shard, gone, batch)
                listed += gone if wanted else []
                progress(count := count + len(gone), total)
            for each in copies:
                self._medium.drop_if_empty(each.folder)
        return Removed(count, listed, batch.name if count and not purge else None)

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

    def freeze(self, progress: Progress = no_progress) -> str:
        """Returns the digest. A frozen cache keeps its list, since a new one would hide any drift."""
        with files.explained(f"freeze {self.root}"):
            lines = open_reader(self.root).checksums(progress)
            with suppress(Frozen), self._changing(), self._medium.staged(sums.PATH, lines) as staged:
                staged.place()
                # What an interrupted freeze left. Where there is no lock, nothing is ever left.
                leftovers = [name for name in self._medium.files(layout.OWN) if name.startswith(f"{sums.NAME}.tmp-")]
                self._medium.delete(leftovers, layout.OWN)
            digest = sums.frozen_digest(self.root)
        if digest is None:
            raise BadInput(f"{self.root}/{sums.PATH} cannot be read. Unfreeze the cache, then freeze it again.")
        return digest

    def unfreeze(self) -> None:
        if self.frozen:
            with files.explained(f"unfreeze {self.root}"), self._medium.locked():
                self._medium.delete([sums.NAME], layout.OWN)

    def count(self) -> int:
        with files.explained(f"read {self.root}"):
            return open_reader(self.root).count()

    def size(self) -> Size:
        with files.explained(f"read {self.root}"):
            return open_reader(self.root).size()

    def refuse_if_frozen(self) -> None:
        if self.frozen:
            raise Frozen("The cache is frozen, so nothing is stored or removed. Unfreeze it to change it.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        # The first check leaves no lock file in a frozen cache; the second closes the race with a freeze.
        self.refuse_if_frozen()
        with self._medium.locked():
            self.refuse_if_frozen()
            yield


def _read(medium: Medium, key: str) -> Entry | None:
    try:
        data = medium.read(layout.relative_path(key))
    except OSError as error:
        raise files.failure(error, f"read from {medium.root}") from error
    return None if data is None else recent.decode(key, data)


def _only_adds_a_tail(new: Entry, old: Entry | None) -> bool:
    """A stream is stored at its end marker, and again if more bytes follow. That is still the one reply."""
    if not (old and old.reply.raw and new.reply.raw):
        return False
    longer = len(new.reply.raw.body) > len(old.reply.raw.body) and new.reply.raw.body.startswith(old.reply.raw.body)
    return longer and (new.reply.text, new.reply.parts) == (old.reply.text, old.reply.parts)
