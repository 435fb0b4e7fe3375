"""Puts an entry's file into a harnessr cache, so that no reply is lost to a race or a replacement."""

import dataclasses
from collections.abc import Callable

from cacheapp.core.errors import Unavailable
from cacheapp.core.lookup import Read, look_up, refuse_to_replace_as_seen
from cacheapp.core.reply import Entry, only_adds_a_tail
from cacheapp.formats import harnessr, layout
from cacheapp.stores import tombstones
from cacheapp.stores.medium import Info, Medium
from cacheapp.stores.tombstones import Tombstones
from cacheapp.stores.trash import Trash
from cacheapp.stores.versions import HeldReply, Versions
from cacheapp.stores.writes import Written
from cacheapp.system import os_errors

_MOST_RACES = 50


class EntryWriter:
    """Its caller has refused a frozen or a missing cache, so that no folder is made in one."""

    def __init__(self, medium: Medium, read: Read, refuse_if_frozen: Callable[[], None]) -> None:
        self._medium, self._read, self._refuse_if_frozen = medium, read, refuse_if_frozen
        self._versions = Versions(medium)

    def write(self, entry: Entry, data: bytes, *, replace: bool, expect_json: bool, as_seen: bool) -> Written:
        """Write `data`, the file for `entry`, unless a usable entry is there and is not to be replaced."""
        key, path = entry.key, layout.relative_path(entry.key)
        entry, data = self._without_purged_prompt(entry, data)

        def earlier() -> Entry | None:
            return None if replace else look_up([self._read], key, None, expect_json=expect_json, as_seen=as_seen)

        def commit() -> Written:
            # Checking under the lock closes the race with a freeze.
            self._refuse_if_frozen()
            # Where there is no lock, another writer may change the file at any step. Then this begins again.
            for _ in range(_MOST_RACES):
                if staged.place():
                    return Written(entry, stored=True)
                if winner := earlier():
                    return Written(winner, stored=False)
                if not replace:
                    refuse_to_replace_as_seen(self._read, key)
                if (found := self._medium.info(path)) and (written := overwrite(found)):
                    return written
            raise Unavailable(f"{self._medium.root}/{path} is being written by other programs. Try again.", "busy")

        def overwrite(found: Info) -> Written | None:
            if found.is_folder:
                raise Unavailable(f"{self._medium.root}/{path} is a folder, not an entry. Move it away.", "read-only")
            old = look_up([self._read], key, None, expect_json=False, as_seen=True)
            if old and old.reply_hash != entry.reply_hash:
                self._versions.keep_for_runs(self._medium.reader().find(key))
            if is_new := not (old and only_adds_a_tail(entry.reply, old.reply)):
                Trash(self._medium).keep_replaced(key)
            return Written(entry, stored=is_new, replaced=is_new) if staged.replace_if(found) else None

        if winner := earlier():
            return Written(winner, stored=False)
        with os_errors.translated(f"write to {self._medium.root}"), self._medium.staged(path, [data]) as staged:
            return self._medium.run_under_lock(commit)

    def write_version(self, entry: Entry, data: bytes) -> Written:
        entry, data = self._without_purged_prompt(entry, data)

        def commit() -> Written:
            self._refuse_if_frozen()
            current = HeldReply.read(self._medium.reader().find(entry.key))
            is_current = current is not None and current.entry.reply_hash == entry.reply_hash
            return Written(entry, stored=not is_current and self._versions.keep(entry, data))

        with os_errors.translated(f"write to {self._medium.root}"):
            return self._medium.run_under_lock(commit)

    def add_prompt(self, twin: Entry) -> bool:
        """Give an entry the prompt of a copy that has the same reply. Returns whether it did."""
        path = layout.relative_path(twin.key)
        with os_errors.translated(f"write to {self._medium.root}"), self._medium.locked():
            self._refuse_if_frozen()
            found, held = self._medium.info(path), self._read(twin.key)
            if not (found and held and held.ref == twin.ref) or self._tombstones().bars_request(twin.key):
                return False
            data = harnessr.encode(dataclasses.replace(held, prompt=twin.prompt, request=twin.request))
            with self._medium.staged(path, [data]) as staged:
                return staged.replace_if(found)

    def _without_purged_prompt(self, entry: Entry, data: bytes) -> tuple[Entry, bytes]:
        """A purged key keeps no request again."""
        if entry.has_prompt and self._tombstones().bars_request(entry.key):
            return (entry := entry.without_prompt()), harnessr.encode(entry)
        return entry, data

    def _tombstones(self) -> Tombstones:
        with os_errors.translated(f"read {self._medium.root}"):
            return tombstones.read(self._medium)
