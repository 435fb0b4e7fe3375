"""Reads what a program needs of a registered cache. Starting Django would take longer than all else in a short run."""

import os
import sqlite3
from contextlib import closing
from typing import NamedTuple

from cacheapp.core.errors import Unavailable
from cacheapp.server import home
from cacheapp.stores import locations


class Registration(NamedTuple):
    name: str
    path: str
    fallback: str
    folder_id: str
    trusted: bool
    keep_prompts: bool


def registrations() -> list[Registration]:
    if os.environ.get("CACHEAPP_DATABASE_URL"):
        from cacheapp.server import boot

        boot.setup()
        boot.migrate()
        from cacheapp.server.models import RegisteredCache

        found = list(map(Registration._make, RegisteredCache.objects.values_list(*Registration._fields)))
        boot.disconnect()
        return found
    if not home.has_database():
        return []
    try:
        with closing(sqlite3.connect(home.database_file(), timeout=30)) as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'cacheapp_cache'").fetchone():
                return []
            rows = database.execute(f"SELECT {', '.join(Registration._fields)} FROM cacheapp_cache").fetchall()
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot use the database {home.database_file()}: {error}") from None
    return list(map(Registration._make, rows))


def find(reference: str, among: list[Registration]) -> Registration | None:
    """The cache at this location, or else with this name. A folder that exists comes before a name."""
    root = locations.resolve(reference)
    at_root = next((each for each in among if locations.resolve(each.path) == root), None)
    named = None if os.path.exists(root) else next((each for each in among if each.name == reference), None)
    return at_root or named
