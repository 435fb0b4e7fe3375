"""Another tool's cache. Its entries can be listed, watched, removed and restored, and never added."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from cacheapp.core import keys
from cacheapp.core.errors import Unavailable, Unusable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.wording import counted
from cacheapp.formats.interface import Format
from cacheapp.stores import locations
from cacheapp.stores.base import Capabilities
from cacheapp.stores.file_store import DiskUse, FileStore
from cacheapp.stores.removal import Purge, Removal
from cacheapp.stores.tool_reader import ToolReader
from cacheapp.stores.tool_trash import ToolTrash, move
from cacheapp.stores.trash import Restored
from cacheapp.system import os_errors
from cacheapp.system.locks import locked

_MOST_NOTES = 5


class ToolStore(FileStore):
    can = Capabilities(list=True, remove=True)
    is_on_disk = True

    def __init__(self, root: str, format: Format) -> None:
        super().__init__(root)
        assert format.editor is not None
        self.format, self._editor = format, format.editor
        self.refusal = f"{format.title}'s cache, in which cacheapp only reads, removes and restores entries"
        self._folder, self._file_name = os.path.split(root) if format.is_one_file else (root, "")

    def reader(self) -> ToolReader:
        self.require_present()
        return ToolReader(self.location, self.format)

    def change_stamp(self) -> object:
        with self.reader() as reader:
            return reader.change_stamps()

    def disk_use(self) -> DiskUse:
        with os_errors.translated(f"read {self.location}"), self.reader() as reader:
            entries, trash = reader.disk_bytes(), self.trash.disk_bytes()
        return DiskUse(entries + trash, entries, trash)

    def why_missing(self) -> str | None:
        root = self.location
        return locations.why_missing(root, self.folder_id or "", lambda: os.path.isdir(root) and not os.listdir(root))

    def has_legacy_entries(self) -> bool:
        return False

    def remove(
        self,
        chosen: Iterable[str],
        *,
        purge: Purge | None = None,
        reason: str = "removed",
        progress: Progress = no_progress,
    ) -> Removal:
        """The result's `keys` include those of entries that went along, such as a reply's other choices."""
        wanted = set(map(keys.listed_key, chosen))
        self.require_changeable("remove")
        if not (wanted or (purge and purge.matches)):
            return Removal(purged=bool(purge))
        removal = self._remove(wanted, purge, reason, progress)
        if others := len(set(removal.keys) - wanted):
            removal.notes.insert(0, f"That includes {counted(others)} that would have answered the same requests.")
        return removal

    def clear(
        self, *, purge: Purge | None = None, progress: Progress = no_progress, only: Collection[str] | None = None
    ) -> Removal:
        if only is not None and not only:
            return Removal(purged=bool(purge))
        removal = self._remove(None if only is None else set(only), purge, "cleared", progress)
        if only:
            with self.reader() as reader:
                removal.note_newer(reader.count())
        removal.note_trash(self.trash.count() if purge and not removal.cancelled else 0)
        return removal

    def _remove(self, wanted: Collection[str] | None, purge: Purge | None, reason: str, progress: Progress) -> Removal:
        with self._changing(f"remove entries from {self.location}") as trash:
            trash.expire()
            with self.reader() as reader:
                slots, batch = reader.select(wanted), trash.new_batch(reason)
                failures = [] if wanted is not None and all(map(reader.holds, sorted(wanted))) else reader.unread()
                gone, shared = set[str](), set[str]()
                doomed = reader.read_all(slot.key for slot in slots)
                matches = purge.with_secrets_of(self.format, doomed).matches if purge else None
                for each in trash.batches() if matches else ():
                    with each.reader() as old:
                        shared |= {copy.key for copy in filter(matches, old.read_all())}.difference(wanted or ())
            failures += trash.delete_copies(shared, set()).failures if shared else []
            if purge and wanted:
                # The copies go first: after an interruption, the entry itself says what is left to do.
                copies = trash.delete_copies(wanted, {slot.request for slot in slots})
                gone, failures = {slot.key for slot in copies.done}, failures + copies.failures
            if purge:
                outcome = move(self._editor, self.location, None, slots, progress, into_trash=False)
                # Also where nothing was found: an earlier purge may have failed at this step.
                failures += self._editor.scrub(self.location)
            else:
                outcome = trash.move_in(self.location, slots, batch, progress)
        done = {slot.key for slot in outcome.done}
        gone = gone.difference(slot.key for slot in slots) | done
        failures = outcome.failures + failures
        if len(failures) > _MOST_NOTES:
            failures[_MOST_NOTES:] = [f"{len(failures) - _MOST_NOTES:,} more files could not be changed."]
        if failures and not gone:
            raise Unavailable(" ".join([f"No entry was removed from {self.name}.", *failures]))
        notes = failures + ([self._editor.caveat] if done and self._editor.caveat else [])
        name = batch.name if gone and not purge else None
        removal = Removal(len(gone), sorted(gone) if wanted else [], name, notes, bool(purge), outcome.cancelled)
        removal.note_copies(len(shared))
        return removal

    @property
    def trash(self) -> ToolTrash:
        self.require_present()
        return ToolTrash(self._folder, self.format, self._file_name)

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        if replace:
            raise self._refused()
        with self._changing(f"restore entries in {self.location}") as trash:
            return trash.restore(batch, progress)

    def _compact(self) -> None:
        if failures := self._editor.scrub(self.location):
            raise Unavailable(" ".join([*failures, "What was in the trash is deleted. Try again to finish."]))

    @contextmanager
    def _changing(self, action: str) -> Iterator[ToolTrash]:
        """Hold cacheapp's lock, which orders our own changes. The editor takes the tool's, where it has one."""
        self.require_changeable("remove")
        try:
            with os_errors.translated(action), locked(self._folder):
                trash = self.trash
                trash.prepare()
                yield trash
        except Unusable as error:
            raise Unavailable(f"Cannot {action}. {error}") from None
