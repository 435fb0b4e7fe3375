"""Turns a command's CACHE argument into a handle. A path needs no database, so Django starts only if there is one."""

import os
from typing import TYPE_CHECKING

from cacheapp.core.errors import NotFound
from cacheapp.server import boot, home
from cacheapp.server.auth.access import Actor, command_line
from cacheapp.stores import locations, opener
from cacheapp.stores.base import Capability, Store
from cacheapp.stores.opener import Source

if TYPE_CHECKING:
    from cacheapp.server.caches.handle import CacheHandle
    from cacheapp.server.caches.registered import RegisteredHandle
    from cacheapp.server.models import RegisteredCache


def open_for_runs(reference: str) -> "CacheHandle":
    """Open a cache to read its runs, which a server's cache allows though it lists no files."""
    return open_cache(reference, "look_up" if locations.is_server(reference) else "list")


def start() -> Actor:
    """Start Django. Call this before importing anything that uses the models."""
    boot.setup()
    boot.migrate()
    return command_line()


def open_cache(reference: str, need: Capability) -> "CacheHandle":
    """Open a registered name or any location."""
    if cache := registration_of(reference):
        cache.store.require(need)
        return handle_on(cache)
    _refuse_unknown_name(reference, f" To make the folder, write .{os.sep}{reference}" if need == "write" else "")
    store = opener.open_store(reference, need)
    store.name = store.location if locations.is_server(reference) else reference
    return _unregistered(store)


def only_cache(source: Source) -> "CacheHandle":
    """The one cache of a source. It may be registered, whatever path led to it."""
    store = source.only_cache()
    return handle_on(cache) if (cache := registration_of(store.location)) else _unregistered(store)


def _unregistered(store: Store) -> "CacheHandle":
    if not store.rest:
        from cacheapp.server.caches.handle import CacheHandle

        return CacheHandle(store)
    from cacheapp.server.caches.remote import RemoteHandle

    return RemoteHandle(store, store.rest)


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


def handle_on(cache: "RegisteredCache") -> "RegisteredHandle":
    from cacheapp.server.caches.registered import RegisteredHandle

    return RegisteredHandle(command_line(), cache)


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
