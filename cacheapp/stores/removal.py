"""Takes entries out of a harnessr cache, to its trash or for good, and says what any removal came to."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, groupby

from cacheapp.core import jsontext, secrets, wire
from cacheapp.core.errors import Unusable
from cacheapp.core.keys import is_legacy
from cacheapp.core.keyset import KeySet
from cacheapp.core.progress import Progress, is_cancelled
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes, Format
from cacheapp.stores import tombstones
from cacheapp.stores.medium import Medium
from cacheapp.stores.trash import REMOVED, Trash
from cacheapp.stores.versions import HeldReply, VersionFile, Versions, path_of

CHOSEN_BY_A_PERSON = ("removed", "cleared")
"""The reasons for a removal that someone asked for entry by entry, or for all. The others follow from a rule."""


@dataclass(frozen=True, slots=True)
class Purge:
    """Has a removal delete for good, and says how far that reaches beyond the keys."""

    matches: Callable[[EntryBytes], bool] | None = None
    """Chooses further copies in the trash, and earlier versions."""
    before: Callable[[Iterator[Entry]], Iterable[str]] = lambda entries: ()
    """Told of all that is about to go. It may return more lines for the tombstones."""

    def with_secrets_of(self, format: Format, entries: Iterable[EntryBytes]) -> "Purge":
        """Also match the old copies that hold a secret which one of these holds. They are read only if needed."""

        @cache
        def wanted() -> set[bytes]:
            found = set[bytes]()
            for entry in filter(None, map(format.entry_or_none, entries)):
                text = jsontext.unescape(jsontext.dump(wire.to_json(entry)))
                found.update(text[each.start : each.end].encode() for each in secrets.find(text))
            return found

        def matches(stored: EntryBytes) -> bool:
            with suppress(Unusable):
                data = format.unpack(stored.data or b"") if wanted() else b""
                if any(secret in data for secret in wanted()):
                    return True
            return self.matches is not None and self.matches(stored)

        return replace(self, matches=matches)


@dataclass(frozen=True, slots=True)
class Removal:
    count: int = 0
    keys: Collection[str] = ()
    """Left empty by a clear, which may remove millions."""
    batch: str | None = None
    """The trash batch that holds them."""
    notes: list[str] = field(default_factory=list)
    """What is left behind, and what may now answer in place of the removed entries."""
    purged: bool = False
    cancelled: bool = False

    def note_legacy(self, has_legacy: Callable[[], bool]) -> None:
        """Warn of legacy entries. A key does not reveal its legacy key, so any that is left might be the one."""
        if not all(map(is_legacy, self.keys)) and has_legacy():
            self.notes.append("A legacy entry for the same request may answer in place of a removed one.")

    def note_copies(self, count: int) -> None:
        if count:
            self.notes.append(f"Also deleted {counted(count, 'copy', 'copies')} from the trash.")

    def note_retracted(self, count: int, batch: str) -> None:
        if count:
            undo = "" if self.batch else f" To undo that, restore the batch {batch}."
            self.notes.append(
                f"{counted(count, 'earlier version')} matched, and got a tombstone each. Only the runs that got "
                f"such a reply still have it.{undo}"
            )

    def note_trash(self, count: int) -> None:
        if count:
            self.notes.append(
                f"The trash still holds {counted(count)} from earlier removals. Empty it to delete those too."
            )

    def note_newer(self, count: int) -> None:
        if count and not self.cancelled:
            self.notes.append(f"The cache still holds {counted(count)} that came after the count.")

    def describe(self) -> str:
        done = f"Purged {counted(self.count)}." if self.purged else f"Moved {counted(self.count)} to the trash."
        return " ".join([done if self.count else "No entry was removed.", *self.notes])


class Remover:
    """Removes the `wanted` entries, or with None all, shard by shard. The caller holds the cache's lock."""

    def __init__(
        self, medium: Medium, wanted: KeySet | None, progress: Progress, before_shard: Callable[[], None]
    ) -> None:
        self._medium, self._wanted, self._progress, self._before_shard = medium, wanted, progress, before_shard
        self._reader, self._trash, self._versions = medium.reader(), Trash(medium), Versions(medium)

    def move_to_trash(self, reason: str) -> Removal:
        batch = self._trash.new_batch(reason)
        if reason in CHOSEN_BY_A_PERSON:
            self._delete_versions_equal_to_entries()
        if reason == REMOVED:
            # First, so that no kill leaves a removal without its tombstone.
            tombstones.add(self._medium, batch.name, map(tombstones.line_for, _entries(self._live())))
        removal = self._each_shard(lambda shard, named, held: self._trash.take(shard, held, batch))
        if not removal.count:
            tombstones.lift(self._medium, batch.name)
        return replace(removal, batch=batch.name if removal.count else None)

    def purge(self, reason: str, reach: Purge) -> Removal:
        """Delete the entries, their copies in the trash, and whatever else may repeat their text."""
        trash, trashed = self._trash, self._trash.count()
        copies = {each: each.reader() for each in trash.batches()}

        def delete(shard: str, named: list[str], held: list[str]) -> list[str]:
            # The copies go first: after an interruption, the entry itself says what is left to do.
            forgotten = trash.forget(shard, named, copies)
            self._medium.delete([layout.file_name(key) for key in held], shard)
            return sorted(forgotten.union(held))

        matches = reach.with_secrets_of(self._reader.format, self._live()).matches
        # A copy under a purged key goes with that key, and so is counted as the entry.
        matched = [
            each for each in filter(matches, self._in_trash()) if not (self._wanted and each.key in self._wanted)
        ]
        # A prune's purge takes only what it would have moved, and leaves the runs their versions.
        versions = list(self._versions_to_purge(reason)) if reason in CHOSEN_BY_A_PERSON else []
        matched += filter(matches, self._versions.read_all()) if reason in CHOSEN_BY_A_PERSON else ()

        def doomed() -> Iterator[Entry]:
            held = (self._versions.load(each.key, each.path) for each in versions)
            old = (each.read_all(key for key in each.all_keys() if self._is_wanted(key)) for each in copies.values())
            return _entries(chain(self._live(), filter(None, held), matched, chain.from_iterable(old)))

        if reason in CHOSEN_BY_A_PERSON:
            more = reach.before(doomed())
            # After a clear, the same requests are usually recorded again.
            lines = ((tombstones.line_for(each), *[each.key] * (reason == REMOVED)) for each in doomed())
            kept_out = chain(more if reason == REMOVED else (), chain.from_iterable(lines))
            tombstones.add(self._medium, trash.new_batch(tombstones.PURGED).name, kept_out)
        paths = {each.path for each in versions} | {stored.path for stored in matched}
        self._versions.delete(paths)
        version_count = sum(path.startswith(layout.VERSIONS) for path in paths)
        removal = replace(self._each_shard(delete), purged=True)
        # A request that missed may repeat the purged one's text under another key, so all of them go.
        asked = [name for name in self._medium.files(layout.RUNS) if name.endswith(layout.RUN_TEXT)]
        self._medium.delete(asked, layout.RUNS)
        for each in copies:
            self._medium.drop_if_empty(each.folder)
        removal.note_copies(trashed and trashed - trash.count())
        if version_count:
            removal.notes.append(f"Also deleted {counted(version_count, 'earlier version')} that runs had got.")
        if any(name.endswith(layout.RUN_REQUESTS) for name in asked):
            removal.notes.append("Also deleted the requests that runs had kept of calls with no entry.")
        return removal

    def _is_wanted(self, key: str) -> bool:
        return self._wanted is None or key in self._wanted

    def _live(self) -> Iterator[EntryBytes]:
        reader = self._reader
        if self._wanted is None:
            return reader.read_all()
        groups = (list(group) for _, group in groupby(self._wanted, lambda key: key[:2]))
        return reader.read_all(key for group in groups for key in reader.held(group))

    def _in_trash(self) -> Iterator[EntryBytes]:
        """What the trash holds, each with its path in the cache."""
        for batch in self._trash.batches():
            yield from (each._replace(path=f"{batch.folder}/{each.path}") for each in batch.reader().read_all())

    def _versions_to_purge(self, reason: str) -> Iterator[VersionFile]:
        """A clear that was confirmed for some entries also takes the versions under keys that have none."""
        for each in self._versions.listed():
            if self._is_wanted(each.key) or (reason != REMOVED and not self._reader.holds(each.key)):
                yield each

    def _delete_versions_equal_to_entries(self) -> None:
        """A reply that came back to its key is also a version. It must not go on answering replays from there."""
        keys = self._reader.held(sorted({each.key for each in self._versions.listed(self._wanted)}))
        held = filter(None, map(HeldReply.read, self._reader.read_all(keys)))
        self._versions.delete(path_of(each.entry.ref) for each in held)

    def _each_shard(self, remove: Callable[[str, list[str], list[str]], list[str]]) -> Removal:
        """`remove` takes a shard, the keys named in it and those of them that are held. It returns those that went."""
        reader, wanted = self._reader, self._wanted
        count, total, listed = 0, reader.count() if wanted is None else len(wanted), KeySet()
        for shard, group in groupby(reader.all_keys() if wanted is None else wanted, lambda key: key[:2]):
            if is_cancelled(self._progress, count, total):
                return Removal(count, listed, cancelled=True)
            self._before_shard()
            named = list(group)
            gone = remove(shard, named, named if wanted is None else reader.held(named))
            listed.update(gone if wanted is not None else ())
            count += len(gone)
        return Removal(count, listed)


def _entries(records: Iterable[EntryBytes]) -> Iterator[Entry]:
    return (held.entry for held in map(HeldReply.read, records) if held)
