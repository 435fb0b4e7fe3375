"""A cache in harnessr's directory layout, which other programs may change while we use it."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import chain

from cacheapp.core import keys
from cacheapp.core.errors import BadInput, Frozen, Unusable
from cacheapp.core.keyset import KeySet
from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MIB
from cacheapp.core.lookup import OnDamage, Read, look_up
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.core.wording import counted
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores import locations, tombstones
from cacheapp.stores.base import Capabilities
from cacheapp.stores.entry_writer import EntryWriter
from cacheapp.stores.file_store import DiskUse, FileStore
from cacheapp.stores.reader import Reader
from cacheapp.stores.removal import Purge, Removal, Remover
from cacheapp.stores.tombstones import Tombstones
from cacheapp.stores.trash import FOLDER as TRASH_FOLDER
from cacheapp.stores.trash import REMOVED, Restored, Trash
from cacheapp.stores.usage import UsageReports
from cacheapp.stores.versions import HeldReply, Versions, path_of
from cacheapp.stores.writes import CONFLICT, WAS_REMOVED, EntryCopy, Receipt, Written, storable
from cacheapp.system import files, os_errors

_WRITERS = 8
_CHECKSUMS_NAME = os.path.basename(layout.CHECKSUMS)
# Enough for the most files that an archive may hold.
_MAX_CHECKSUMS_BYTES = 512 * MIB


class DirectoryStore(FileStore):
    can = Capabilities(list=True, look_up=True, write=True, remove=True, freeze=True)

    def __init__(self, root: str, fallback: str | None = None) -> None:
        """`root` and `fallback` are resolved locations. Nothing is made until the first write."""
        super().__init__(root)
        self.medium = self._medium = locations.medium_at(root)
        self.is_on_disk, self.usage = self._medium.is_on_disk, UsageReports(self._medium)
        self.versions = Versions(self._medium)
        self._writer = EntryWriter(self._medium, self._read, self.refuse_if_frozen)
        self.fallback = DirectoryStore(fallback) if fallback else None
        self._places: list[Read] = [each._read for each in (self, self.fallback) if isinstance(each, DirectoryStore)]

    def ignore_fallback(self) -> None:
        self._places = self._places[:1]

    def why_missing(self) -> str | None:
        root = self.location

        def is_bare() -> bool:
            return not (layout.shards(root) or files.is_folder(os.path.join(root, layout.OWN)))

        return None if self.folder_id is None else locations.why_missing(root, self.folder_id, is_bare)

    def why_fallback_never_answers(self) -> str | None:
        from cacheapp.stores import discovery

        if self.fallback is None or self.fallback.location == layout.usual_fallback(self.location):
            return None
        root = self.fallback.location
        if locations.in_bucket(root):
            return None if discovery.at(root) else f"The fallback {root} holds no entries."
        if not os.path.isdir(root):
            return f"The fallback {root} is not there, so it answers nothing."
        if not layout.is_cache(root) and (below := discovery.under(root)):
            return f"The fallback {root} is not a harnessr cache, so it answers nothing. {below[0].root} is one."
        return None

    def reader(self) -> Reader:
        self.require_present()
        return self._medium.reader()

    def disk_use(self) -> DiskUse:
        with os_errors.translated(f"read {self.location}"):
            trash, own, total = self.trash.disk_bytes(), self._medium.disk_bytes(layout.OWN), self._medium.disk_bytes()
        return DiskUse(total, total - own, trash)

    def change_stamp(self) -> object:
        if not self._medium.is_on_disk:
            return self._medium.info(layout.CHECKSUMS)
        watched = layout.CHECKSUMS, "", TRASH_FOLDER, layout.PINS, layout.VERSIONS
        others = (files.stamp_of(os.path.join(self.location, path)) for path in watched)
        return self.reader().change_stamps(), list(others)

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        found = look_up(self._places, key, legacy_key, expect_json=expect_json, as_seen=as_seen, on_damage=on_damage)
        if found is None:
            self._require_same_folder()
        return found

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False, as_seen: bool = False) -> Written:
        keys.current_key(entry.key)
        self.require("write")._require_same_folder()
        self.refuse_if_frozen()
        entry = storable(entry, expect_json=expect_json)
        return self._writer.write(
            entry, harnessr.encode(entry), replace=replace, expect_json=expect_json, as_seen=as_seen
        )

    def put_file(self, entry: Entry, data: bytes) -> Written:
        """Copy in one entry as the file `data`. The caller has refused a frozen cache."""
        return self._writer.write(entry, data, replace=False, expect_json=False, as_seen=True)

    def put_files(
        self, copies: Sequence[EntryCopy], *, keep_removed: bool = False, as_versions: bool = False
    ) -> Receipt:
        from concurrent.futures import ThreadPoolExecutor

        self.require_changeable("write")
        receipt, wanted = Receipt(), {entry.key: (entry, data) for entry, data in copies}
        self._add_missing_tombstones()
        removed = self.tombstones()
        for entry, _ in copies:
            if removed.removed_at(entry, purged_only=not keep_removed) and not self.find_reply(entry.ref):
                receipt.refused[wanted.pop(entry.key)[0].key] = WAS_REMOVED
        write = self._writer.write_version if as_versions else self.put_file
        # Each write waits for the disk, and the waits overlap.
        with ThreadPoolExecutor(_WRITERS) as writers:
            results = writers.map(lambda copy: write(*copy), wanted.values())
            for (entry, _), written in zip(wanted.values(), results, strict=True):
                if written.stored:
                    receipt.stored.add(entry.key)
                elif written.entry.reply_hash != entry.reply_hash:
                    receipt.refused[entry.key] = CONFLICT
                elif entry.has_prompt and not written.entry.has_prompt and self._writer.add_prompt(entry):
                    receipt.prompted.add(entry.key)
        return receipt

    def tombstones(self) -> Tombstones:
        with os_errors.translated(f"read {self.location}"):
            return tombstones.read(self._medium)

    def _add_missing_tombstones(self) -> None:
        """A trash from before there were tombstones has removals without them."""
        with os_errors.translated(f"write to {self.location}"):
            known = self.tombstones().by_batch
            for batch in (each for each in self.trash.batches() if each.reason == REMOVED and each.name not in known):
                held = filter(None, map(HeldReply.read, batch.reader().read_all()))
                tombstones.add(self._medium, batch.name, (tombstones.line_for(each.entry) for each in held))

    def put_version(self, entry: Entry) -> None:
        self.require_changeable("write")
        entry = storable(entry)
        self._writer.write_version(entry, harnessr.encode(entry))

    def replies_under(self, key: str, reply: str | None = None) -> Iterator[HeldReply]:
        with os_errors.translated(f"read {self.location}"):
            current = HeldReply.read(self.reader().find(keys.any_key(key)))
            if current and reply in (None, current.entry.reply_hash):
                yield current
            for path in [path_of(ReplyRef(key, reply))] if reply else [each.path for each in self.versions.under(key)]:
                if (held := HeldReply.read(self.versions.load(key, path))) and reply in (None, held.entry.reply_hash):
                    yield held
        if self.fallback and len(self._places) > 1:
            yield from self.fallback.replies_under(key, reply)

    def version_paths(self, keys: Sequence[str]) -> set[str]:
        with os_errors.translated(f"read {self.location}"):
            return {file.path for file in self.versions.listed(set(keys))}

    def remove(
        self,
        chosen: Iterable[str],
        *,
        purge: Purge | None = None,
        reason: str = "removed",
        progress: Progress = no_progress,
    ) -> Removal:
        removal = self._remove(KeySet.of(chosen, keys.any_key), purge, reason, progress)
        if self.fallback and (held := sum(map(self.fallback.reader().holds, removal.keys))):
            removal.notes.append(
                f"The fallback directory holds {counted(held)} under the same keys, and will answer with them."
            )
        return removal

    def clear(
        self, *, purge: Purge | None = None, progress: Progress = no_progress, only: Collection[str] | None = None
    ) -> Removal:
        removal = self._remove(None if only is None else KeySet.of(only, keys.any_key), purge, "cleared", progress)
        removal.note_newer(0 if only is None else self.reader().count())
        if removal.cancelled:
            return removal
        with suppress(OSError):
            UsageReports(self._medium).note_cleared()
        removal.notes.extend(f"{shard} is a link, and what it leads to stays." for shard in self.reader().problems)
        if self.fallback and self.fallback.reader().shards():
            removal.notes.append("The fallback directory is as it was, and will answer for the entries that it holds.")
        removal.note_trash(self.trash.count() if purge else 0)
        return removal

    def _remove(self, wanted: KeySet | None, purge: Purge | None, reason: str, progress: Progress) -> Removal:
        self.require_changeable("remove")
        if not self._medium.exists():
            return Removal()
        with self._changing(f"remove entries from {self.location}"):
            self.trash.expire()
            # Where there is no lock, a freeze can come between two shards.
            remover = Remover(self._medium, wanted, progress, before_shard=self.refuse_if_frozen)
            return remover.purge(reason, purge) if purge else remover.move_to_trash(reason)

    def retract_versions(self, matches: Callable[[EntryBytes], bool], batch: str | None) -> tuple[int, str]:
        """Leave tombstones for the earlier versions that match, since a colleague may hold one as an entry.

        They join those of `batch`, if there is one. Returns how many there are, and their batch.
        """
        with self._changing(f"remove entries from {self.location}"):
            batch, known = batch or self.trash.new_batch(REMOVED).name, self.tombstones()
            entries = filter(None, map(self.format.entry_or_none, filter(matches, self.versions.read_all())))
            if lines := [tombstones.line_for(each) for each in entries if not known.removed_at(each)]:
                tombstones.add(self._medium, batch, chain(known.by_batch.get(batch, ()), lines))
        return len(lines), batch

    @property
    def trash(self) -> Trash:
        self.require_present()
        return Trash(self._medium)

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        with self._changing(f"restore entries in {self.location}"):
            is_gone = batch not in {each.name for each in self.trash.batches()}
            if batch and is_gone and (lifted := tombstones.lift(self._medium, batch)):
                return Restored(0, [], 0, lifted)
            if replace and batch:
                self.trash.make_way(batch, self.versions.keep_for_runs)
            name = self.trash.find(batch).name
            restored = self.trash.restore(name, progress, self.versions.keep_for_runs)
            if name not in (each.name for each in self.trash.batches()):
                tombstones.lift(self._medium, name)
            return restored

    def _compact(self) -> None:
        for shard in self.reader().shards() if self.is_on_disk else ():
            with suppress(OSError):
                os.rmdir(os.path.join(self.location, shard))
        self._medium.drop_if_empty(TRASH_FOLDER)

    @property
    def frozen(self) -> bool:
        with os_errors.translated(f"read {self.location}"):
            return self._medium.info(layout.CHECKSUMS) is not None

    def open_checksums(self) -> BufferedReader | None:
        return self._medium.open(layout.CHECKSUMS, _MAX_CHECKSUMS_BYTES)

    def run_checksums(self) -> list[bytes]:
        return list(self._run_checksums())

    def _run_checksums(self) -> Iterator[bytes]:
        # The causes of misses are left out: a copy may gain those later.
        records = [path for path in self.record_paths() if not path.endswith(layout.RUN_CAUSES)]
        for path in [*records, *(each.path for each in self.versions.listed())]:
            with suppress(Unusable):
                if file := self._medium.open(path, MAX_ARCHIVE_BYTES):
                    with file:
                        yield layout.checksum_line(path, hashlib.file_digest(file, "sha256").hexdigest())

    def record_paths(self) -> list[str]:
        """The files that the records of runs consist of, sorted."""
        names = sorted(name for name, info in self._medium.files(layout.RUNS).items() if not info.is_folder)
        return [f"{layout.RUNS}/{name}" for name in names if layout.is_record_file(name)]

    def freeze(self, progress: Progress = no_progress) -> str:
        """Write the checksums. A frozen cache keeps its list, since a new one would hide any drift."""
        with os_errors.translated(action := f"freeze {self.location}"):
            lines = chain(self.reader().checksums(progress), self._run_checksums())
            with suppress(Frozen), self._changing(action), self._medium.staged(layout.CHECKSUMS, lines) as staged:
                staged.place()
                # What an interrupted freeze left. Where there is no lock, nothing is ever left.
                names = self._medium.files(layout.OWN)
                self._medium.delete([name for name in names if name.startswith(f"{_CHECKSUMS_NAME}.tmp-")], layout.OWN)
            if digest := self.frozen_digest():
                return digest
        raise BadInput(f"{self.location}/{layout.CHECKSUMS} cannot be read. Unfreeze the cache, then freeze it again.")

    def unfreeze(self) -> None:
        self.require("freeze").require_present()
        if self.frozen:
            with os_errors.translated(f"unfreeze {self.location}"), self._medium.locked():
                self._medium.delete([_CHECKSUMS_NAME], layout.OWN)

    def _read(self, key: str) -> Entry | None:
        try:
            data = self._medium.read(layout.relative_path(key))
        except OSError as error:
            raise os_errors.translate(error, f"read from {self.location}") from error
        return None if data is None else harnessr.decode(key, data, check_body=False).entry

    def _require_same_folder(self) -> None:
        """A quick `require_present`, for a look-up or a write, which would meet an unreadable folder by itself."""
        with suppress(OSError):
            if self.folder_id and locations.folder_id(self.location) == self.folder_id:
                return
        self.require_present()

    @contextmanager
    def _changing(self, action: str) -> Iterator[None]:
        # The first check leaves no lock file in a frozen cache; the second closes the race with a freeze.
        self.require_changeable("remove")
        with os_errors.translated(action), self._medium.locked():
            self.refuse_if_frozen()
            yield
