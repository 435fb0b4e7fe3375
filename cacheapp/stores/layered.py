"""A local cache before the team's."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace as changed
from typing import Any

from cacheapp.core.errors import CacheappError, Frozen, NotStorable, Unavailable, is_fatal
from cacheapp.core.keyset import KeySet
from cacheapp.core.lookup import OnDamage
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.stores import tombstones
from cacheapp.stores.base import Store
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.reader import Reader
from cacheapp.stores.removal import Removal
from cacheapp.stores.tombstones import Tombstones
from cacheapp.stores.versions import HeldReply
from cacheapp.stores.writes import WAS_REMOVED, Written, refuse_secret, storable
from cacheapp.system import os_errors

_TOMBSTONE_SECONDS = 60


class LayeredStore(Store):
    """Look-ups and writes reach both caches, and either goes on without the other. All else is the local one's."""

    def __init__(self, local: DirectoryStore, team: Store, copies_hits: bool) -> None:
        super().__init__(local.location)
        self.name, self.can, self.refusal, self.fallback = local.name, local.can, local.refusal, local.fallback
        self.usage, self.medium, self.team, self.takes_prompts = local.usage, local.medium, team, local.takes_prompts
        self._local, self._team, self._copies_hits = local, team, copies_hits
        self._on_error: Callable[[CacheappError], None] = lambda error: None
        self._keeps_prompts: Callable[[], bool] = lambda: False
        self._removed, self._removed_until = tombstones.NONE, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return LayeredStore, (self._local, self._team, self._copies_hits)

    def set_hooks(self, on_error: Callable[[CacheappError], None], keeps_prompts: Callable[[], bool]) -> None:
        """Name who is told of a failure that the store goes on without, and who says if its copies keep prompts."""
        self._on_error, self._keeps_prompts = on_error, keeps_prompts

    def drop_retracted(self) -> int:
        """Learn what the team has removed, and move the local copies of that to the trash. Returns how many."""
        self._removed_until = 0
        with self._local.reader() as reader, os_errors.translated(f"read {self.location}"):
            held = map(HeldReply.read, reader.read_all(reader.held(list(self._team_tombstones().keys()))))
            return self._trash([each for each in held if each and self._is_retracted(each.entry)])

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        try:
            if found := self._local.lookup(
                key, legacy_key, expect_json=expect_json, as_seen=as_seen, on_damage=on_damage
            ):
                if not self._is_retracted(found):
                    return found
                self._trash(list(self._local.replies_under(found.key, found.reply_hash)))
        except Unavailable as error:
            self._on_error(error)
        found = None
        try:
            found = self._team.lookup(key, legacy_key, expect_json=expect_json, as_seen=as_seen, on_damage=on_damage)
        except Unavailable as error:
            self._team_failed(error)
        if found and self._copies_hits:
            self._copy_down(self._as_copy(found))
        return found and changed(found, counted_by_team=self._team.rest is not None)

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False, as_seen: bool = False) -> Written:
        """The team is asked first, since its first writer wins."""
        options = {"replace": replace, "expect_json": expect_json, "as_seen": as_seen}
        entry, shared = storable(entry, expect_json=expect_json), None
        try:
            self._check_shareable(entry)
            shared = self._team.put(entry if self._team.takes_prompts else entry.without_prompt(), **options)
        except NotStorable as error:
            # It is still good here. That the team's side kept another reply as seen is no news.
            if error.code != "as-seen":
                self._on_error(NotStorable(f"{error} It stays in the local cache.", error.code))
        except CacheappError as error:
            self._team_failed(error)
        try:
            if shared is None or shared.stored:
                own = self._local.put(entry, **options)
                if own.stored or shared is None:
                    return own
            # What lies here is not what the team holds.
            self._local.put(entry if shared.stored else self._as_copy(shared.entry), **options | {"replace": True})
        except (Unavailable, Frozen) as error:
            if shared is None:
                raise
            self._on_error(error)
        assert shared is not None
        return shared

    def put_version(self, entry: Entry) -> None:
        try:
            with suppress(NotStorable):
                self._check_shareable(entry)
                self._team.put_version(entry if self._team.takes_prompts else entry.without_prompt())
        except CacheappError as error:
            self._team_failed(error)
        self._local.put_version(entry)

    def replies_under(self, key: str, reply: str | None = None) -> Iterator[HeldReply]:
        yield from self._local.replies_under(key, reply)
        yield from self._team.replies_under(key, reply)

    def reader(self) -> Reader:
        return self._local.reader()

    def why_missing(self) -> str | None:
        return self._local.why_missing()

    @property
    def frozen(self) -> bool:
        return self._local.frozen

    def remove(self, chosen: Iterable[str], **options: Any) -> Removal:
        return self._local.remove(chosen, **options)

    def clear(self, **options: Any) -> Removal:
        return self._local.clear(**options)

    def close(self) -> None:
        self._team.close()

    def _team_tombstones(self) -> Tombstones:
        if time.monotonic() >= self._removed_until:
            self._removed_until = time.monotonic() + _TOMBSTONE_SECONDS
            # A team that cannot be reached is reported by the look-ups and writes that need it.
            with suppress(CacheappError):
                self._removed = self._team.tombstones()
        return self._removed

    def _is_retracted(self, entry: Entry) -> bool:
        """Whether the team removed this reply after it was made, and has not stored it again."""
        if (self._team_tombstones().removed_at(entry) or -1) < (entry.created or 0):
            return False
        with suppress(CacheappError):
            return not ((held := self._team.find(entry.key)) and held.ref == entry.ref)
        return True

    def _trash(self, retracted: list[HeldReply]) -> int:
        """The runs that got such a reply keep it as a version. Where nothing may change, it is only not served."""
        own = [each for each in retracted if each.is_current]
        if not (own and self._copies_hits) or self._local.frozen:
            return 0
        with os_errors.translated(f"write to {self.location}"):
            for each in own:
                self._local.versions.keep_for_runs(each.stored)
        return self._local.remove(KeySet(each.entry.key for each in own), reason="retracted").count

    def _check_shareable(self, entry: Entry) -> None:
        refuse_secret(entry)
        if self._team_tombstones().removed_at(entry):
            raise NotStorable("Someone removed this very reply from the team's cache.", WAS_REMOVED[0])

    def _as_copy(self, entry: Entry) -> Entry:
        return entry if self._keeps_prompts() else entry.without_prompt()

    def _copy_down(self, entry: Entry) -> None:
        try:
            with suppress(Frozen):
                self._local.require_changeable("write")
                self._local.put_file(entry, harnessr.encode(entry))
        except CacheappError as error:
            self._on_error(error)

    def _team_failed(self, error: CacheappError) -> None:
        advice = f"The local cache goes on, and this catches up later: cacheapp push {self.name} {self._team.location}"
        self._on_error(error if is_fatal(error) else Unavailable(f"{error} {advice}", "team"))
