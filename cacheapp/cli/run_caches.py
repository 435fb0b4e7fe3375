"""Opens the caches of a run. Starting Django would take longer than a short run, so this does without it."""

import os
from contextlib import suppress

from cacheapp.cli import terminal
from cacheapp.core.errors import NotFound, Unavailable
from cacheapp.server import registrations
from cacheapp.stores import locations
from cacheapp.stores.base import Store
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.opener import open_store


def open_trusted(reference: str, *, offline: bool) -> Store:
    """Open a cache that is trusted. A registered or a server's cache decides itself whether it takes prompts."""
    if locations.is_server(reference):
        store = open_store(reference, "look_up")
        try:
            _ask_server(store)
        except Unavailable as error:
            if offline:
                raise
            terminal.note(f"cacheapp: {error}")
        return store
    if not (known := registrations.find(reference, everyone := registrations.registrations())):
        return open_store(reference, "look_up")
    registrations.require_trusted(known.name, known.trusted)
    store = open_store(known.path, "look_up", fallback=known.fallback or None)
    assert isinstance(store, FileStore)
    store.name, store.folder_id, store.takes_prompts = known.name, known.folder_id, bool(known.keep_prompts)
    if store.fallback and (other := registrations.find(store.fallback.location, everyone)) and not other.trusted:
        store.ignore_fallback()
    store.require_present()
    return store


def open_team(remote: str) -> Store:
    """A wrong token or an unknown cache is refused before the command starts. A server that is down warns later."""
    if locations.is_server(remote):
        team = open_store(remote, "look_up")
        with suppress(Unavailable):
            _ask_server(team)
        return team
    team = open_trusted(remote, offline=False)
    if team.is_on_disk and not os.path.lexists(team.location):
        raise NotFound(f"There is no cache named {remote}, and no such folder. See `cacheapp list`.")
    return team


def _ask_server(store: Store) -> None:
    assert store.rest is not None
    described = store.rest.ask("GET", "")
    registrations.require_trusted(store.location, described["trusted"])
    store.takes_prompts = bool(described["keep_prompts"])
