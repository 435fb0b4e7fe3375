"""Turns a command's CACHE argument into a store. A path needs no database, so Django starts only if there is one."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cacheapp.core.errors import NotFound
from cacheapp.server import boot, home
from cacheapp.server.auth.access import Actor, command_line
from cacheapp.stores import locations, opener
from cacheapp.stores.base import Capability, Store
from cacheapp.stores.opener import Source

if TYPE_CHECKING:
    from cacheapp.runs.log.base import RunLog
    from cacheapp.runs.record import RunRecord
    from cacheapp.server.caches.changes import Changes
    from cacheapp.server.models import RegisteredCache
    from cacheapp.stores.removal import Removal
    from cacheapp.transfer.selected import Selected


@dataclass(frozen=True)
class Opened:
    store: Store
    registration: "RegisteredCache | None"

    @property
    def changes(self) -> "Store | Changes":
        """What to make changes through. For a registered cache that also keeps the log and the index."""
        return self.store if self.registration is None else changes_to(self.registration)

    @property
    def keeps_prompts(self) -> bool:
        return self.registration.keep_prompts if self.registration else self.store.keeps_prompts()

    @cached_property
    def log(self) -> "RunLog":
        """In a registered cache, an attached recording is a run too."""
        if self.registration:
            from cacheapp.server.run_records import IndexedRunLog

            return IndexedRunLog(self.registration)
        from cacheapp.runs.log import log_of

        return log_of(self.store)

    def read_run(self, reference: str | None, *, requests: bool = False, complete: bool = False) -> "RunRecord":
        """With `complete`, a name is refused if its latest run stopped short."""
        header = self.log.find_complete(reference) if complete and reference else self.log.find(reference)
        return self.log.read(header, requests=requests)

    def with_recordings(self, what: "Selected") -> "Selected":
        if not self.registration:
            return what
        from cacheapp.server.caches import exports

        return exports.with_recordings(self.registration, what)

    def remove(self, keys: "Collection[str] | None", rule: str = "", **options: Any) -> "Removal":
        """Remove entries, or with None all, by the rules for pins. `rule` says for the log how they were chosen."""
        from cacheapp.runs import pins

        if self.registration:
            changes = changes_to(self.registration)
            return changes.clear(**options) if keys is None else changes.remove(keys, rule=rule, **options)
        removal = pins.remove_entries(self.store, keys, **options)
        if keys is not None:
            removal.note_legacy(self.store.has_legacy_entries)
        return removal


def open_for_runs(reference: str) -> Opened:
    """Open a cache to read its runs, which a server's cache allows though it lists no files."""
    return open_cache(reference, "look_up" if locations.is_server(reference) else "list")


def start() -> Actor:
    """Start Django. Call this before importing anything that uses the models."""
    boot.setup()
    boot.migrate()
    return command_line()


def open_cache(reference: str, need: Capability) -> Opened:
    """Open a registered name or any location."""
    if cache := registration_of(reference):
        from cacheapp.server import run_records

        if need in ("write", "remove"):
            run_records.pinned(cache)  # This moves any pin that is still in the database into the cache.
        return Opened(cache.store.require(need), cache)
    _refuse_unknown_name(reference, f" To make the folder, write .{os.sep}{reference}" if need == "write" else "")
    store = opener.open_store(reference, need)
    store.name = store.location if locations.is_server(reference) else reference
    return Opened(store, None)


def open_source(reference: str) -> Source:
    """Open every cache that a name or a location stands for, to read them."""
    if cache := named(reference):
        from cacheapp.server.background import audits

        return audits.source_of(cache)
    return opener.open_source(reference)


def named(reference: str) -> "RegisteredCache | None":
    """The registered cache of this name, or None for a location. An existing path needs no database."""
    if os.path.basename(reference) != reference or os.path.exists(locations.resolve(reference)):
        return None
    cache = registration_of(reference)
    if cache is None:
        _refuse_unknown_name(reference)
    else:
        cache.store.require_present()
    return cache


def as_new_folder(reference: str) -> str:
    """Where a bare name is no registered cache, the folder of that name, which need not exist."""
    is_bare = os.path.basename(reference) == reference and reference.strip()
    return os.path.join(os.curdir, reference) if is_bare and not registration_of(reference) else reference


def registered(reference: str) -> "RegisteredCache":
    """The registered cache with this name or path. Anything else is refused."""
    if cache := registration_of(reference):
        return cache
    _refuse_unknown_name(reference)
    raise NotFound(f"{locations.resolve(reference)} is not registered. Register it with `cacheapp add`.")


def changes_to(cache: "RegisteredCache") -> "Changes":
    from cacheapp.server.caches.changes import Changes

    return Changes(command_line(), cache)


def registration_of(reference: str) -> "RegisteredCache | None":
    """The registered cache with this name or at this location, if there is a database and it has one."""
    if locations.is_server(reference) or not (locations.resolve(reference) and home.has_database()):
        return None
    start()
    from cacheapp.server.caches import registry

    return registry.find(reference)


def _refuse_unknown_name(reference: str, advice: str = "") -> None:
    if os.path.basename(reference) == reference and not os.path.lexists(locations.resolve(reference)):
        raise NotFound(
            f"There is no cache named {reference}, and no such folder or archive. See `cacheapp list`.{advice}"
        )
