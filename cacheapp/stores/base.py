"""What every store offers, and how it says what it cannot do."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from io import BufferedReader
from itertools import filterfalse
from typing import Any, Literal, NamedTuple, Protocol, Self

from cacheapp.core.errors import Frozen, ReadOnly, Unavailable, Unusable
from cacheapp.core.keys import is_legacy
from cacheapp.core.limits import MIB
from cacheapp.core.lookup import OnDamage
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.formats import harnessr, layout
from cacheapp.stores import tombstones
from cacheapp.stores.medium import Medium
from cacheapp.stores.reader import Reader, Size
from cacheapp.stores.removal import Purge, Removal
from cacheapp.stores.tombstones import Tombstones
from cacheapp.stores.usage import UsageReports
from cacheapp.stores.versions import HeldReply
from cacheapp.stores.writes import EntryCopy, Receipt, Written
from cacheapp.system import os_errors

Capability = Literal["list", "look_up", "write", "remove", "freeze"]


_LONGEST_CHECKSUM_LINE = 1024


class Capabilities(NamedTuple):
    list: bool = False
    look_up: bool = False
    write: bool = False
    remove: bool = False
    freeze: bool = False


class RestClient(Protocol):
    """Paths are below the cache's own address."""

    def ask(
        self, method: str, path: str, body: object = None, params: dict[str, Any] | None = None, *, slow: bool = False
    ) -> dict[str, Any]:
        """Call a route, with JSON both ways."""

    def pages(self, path: str, **params: object) -> Iterator[dict[str, Any]]:
        """The items of a listing, page after page."""

    def keeps_prompts(self) -> bool: ...


class Store:
    """A cache's entries, wherever they live. An operation that `can` does not allow raises `ReadOnly`."""

    can = Capabilities()
    refusal = ""
    """Completes the sentence "NAME is ...", to say why an operation is not allowed."""
    format = harnessr.FORMAT
    fallback: "Store | None" = None
    is_on_disk = False
    """Whether it is files on a disk, which have a lock and are quick to look at."""
    decides_prompts = False
    """Whether it has a setting of its own for keeping prompts, so that a client offers them all."""
    takes_prompts = True
    """False where its settings are known to allow none."""
    team: "Store | None" = None
    """The cache that a local one stands before."""
    usage: UsageReports | None = None
    medium: Medium | None = None
    """What a harnessr cache's files lie on."""
    rest: RestClient | None = None
    """The way to its server, which keeps the records of runs and explains misses."""
    folder_id: str | None = None
    """The folder that last held the entries, or "" if none has. None for a cache that its first write may make."""

    def __init__(self, location: str) -> None:
        self.location = self.name = location

    def require(self, capability: Capability) -> Self:
        if not getattr(self.can, capability):
            raise self._refused()
        return self

    def require_present(self) -> None:
        """Refuse a missing cache, so that it never looks empty and nothing is written in an absent disk's place."""
        if reason := self.why_missing():
            raise Unavailable(f"The cache {self.name} is not there. {reason}", "missing")

    def require_changeable(self, capability: Capability) -> None:
        self.require(capability).require_present()
        self.refuse_if_frozen()

    def refuse_if_frozen(self) -> None:
        if self.frozen:
            raise Frozen("The cache is frozen, so nothing is stored or removed. Unfreeze it to change it.")

    def why_missing(self) -> str | None:
        return None

    @property
    def frozen(self) -> bool:
        return False

    def frozen_digest(self) -> str | None:
        """The digest at the moment of freezing. None if the cache is not frozen, or its list cannot be read."""
        with suppress(Unusable):
            if file := self.open_checksums():
                with file:
                    running = hashlib.sha256()
                    # Git on Windows may have changed the line ends.
                    while block := file.read(MIB):
                        running.update(block.replace(b"\r", b""))
                    return running.hexdigest()
        return None

    def digest(self) -> str:
        """The digest of the cache as it is now. It covers the files of runs if the frozen list does."""
        with os_errors.translated(f"read {self.location}"), self.reader() as reader:
            return reader.digest(self.run_checksums() if self.list_covers_runs() else ())

    def run_checksums(self) -> list[bytes]:
        """The lines of `SHA256SUMS` for the records of runs and the earlier versions. They follow the entries'."""
        return []

    def list_covers_runs(self) -> bool:
        """Whether it is frozen with a list that names files of runs. A list from before those were covered does not."""
        with suppress(Unusable):
            if file := self.open_checksums():
                with file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_CHECKSUM_LINE))
                    return f" {layout.OWN}/".encode() in file.read()
        return False

    def reader(self) -> Reader:
        """Open a reader. It may list the cache once and keep that view, so open one for each piece of work."""
        raise self._refused()

    def size(self) -> Size:
        with os_errors.translated(f"read {self.location}"), self.reader() as reader:
            return reader.size()

    def has_legacy_entries(self) -> bool:
        """Whether a listing finds a legacy key, here or in the fallback."""
        with suppress(OSError, ReadOnly):
            return any(is_legacy(key) for each in (self, self.fallback) if each for key in each.reader().all_keys())
        return False

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        """The entry that answers. With `as_seen` the caller is a run, which also takes what runs kept as seen."""
        raise self._refused()

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False, as_seen: bool = False) -> Written:
        raise self._refused()

    def put_files(
        self, copies: Sequence[EntryCopy], *, keep_removed: bool = False, as_versions: bool = False
    ) -> Receipt:
        """Copy in entries with distinct keys, but for those that were purged here, or with `keep_removed` removed.

        With `as_versions` they are kept for the runs that name them, and answer no look-up.
        """
        raise self._refused()

    def put_version(self, entry: Entry) -> None:
        """Keep a reply that a run was given, though another came first under its key. Only records can name it."""

    def replies_under(self, key: str, reply: str | None = None) -> Iterator[HeldReply]:
        """The entry under a key and then its earlier versions, or only those that have this reply's hash."""
        raise self._refused()

    def find_reply(self, ref: ReplyRef) -> HeldReply | None:
        return next(self.replies_under(*ref), None)

    def version_paths(self, keys: Sequence[str]) -> set[str]:
        """The files of the earlier versions under some keys."""
        raise self._refused()

    def tombstones(self) -> Tombstones:
        return tombstones.NONE

    def keeps_prompts(self) -> bool:
        """False if it would drop any prompt that it was given."""
        return self.takes_prompts

    def entries(self, skip: Callable[[str], bool] = lambda key: False) -> Iterator[Entry]:
        """Every entry that can be decoded, but for those whose key is skipped."""
        with os_errors.translated(f"read {self.location}"), self.reader() as reader:
            yield from filter(
                None, map(self.format.entry_or_none, reader.read_all(filterfalse(skip, reader.all_keys())))
            )

    def find(self, key: str) -> Entry | None:
        """The entry under a key, whether or not it would answer. This is not a look-up, and counts nothing."""
        with os_errors.translated(f"read {self.location}"), self.reader() as reader:
            return self.format.entry_or_none(reader.find(key))

    def open_checksums(self) -> BufferedReader | None:
        """The list as it was written at the freeze, or None if the cache is not frozen. Raises `Unusable`."""
        return None

    def remove(
        self,
        chosen: Iterable[str],
        *,
        purge: Purge | None = None,
        reason: str = "removed",
        progress: Progress = no_progress,
    ) -> Removal:
        """Move entries to the trash. `purge` deletes them, and their old copies, for good."""
        raise self._refused()

    def clear(
        self, *, purge: Purge | None = None, progress: Progress = no_progress, only: Collection[str] | None = None
    ) -> Removal:
        """Remove every entry, or with `only` those that were counted for a confirmation."""
        raise self._refused()

    def close(self) -> None:
        """Release connections. The store still works afterwards."""

    def _refused(self) -> ReadOnly:
        return ReadOnly(f"{self.name} is {self.refusal}.")
