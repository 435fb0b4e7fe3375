"""Reads what a program needs of the database. Starting Django would take longer than all else in a short run."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from cacheapp.core.errors import AccessDenied, BadInput, Unavailable
from cacheapp.providers.prices import OwnPrice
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
    return list(map(Registration._make, _rows("cacheapp_cache", Registration._fields)))


def own_prices() -> dict[str, OwnPrice]:
    return {model: OwnPrice(*rest) for model, *rest in _rows("cacheapp_modelprice", ("model", *OwnPrice._fields))}


def _rows(table: str, columns: Sequence[str]) -> list[Any]:
    query = f"SELECT {', '.join(columns)} FROM {table}"
    if os.environ.get("CACHEAPP_DATABASE_URL"):
        from django.db import connection

        from cacheapp.server import boot

        boot.setup()
        boot.migrate()
        with connection.cursor() as cursor:
            found: list[Any] = cursor.execute(query).fetchall()
        boot.disconnect()
        return found
    if not home.has_database():
        return []
    try:
        with closing(sqlite3.connect(home.database_file(), timeout=30)) as database:
            is_there = database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone()
            return database.execute(query).fetchall() if is_there else []
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot use the database {home.database_file()}: {error}") from None


def find(reference: str, among: list[Registration]) -> Registration | None:
    """The cache with this name, or else at this location."""
    if named := next((each for each in among if each.name == reference), None):
        refuse_two_meanings(reference, named.path)
    root = locations.resolve(reference)
    return named or next((each for each in among if locations.resolve(each.path) == root), None)


def refuse_two_meanings(name: str, path: str) -> None:
    """Refuse the name of the cache at `path` if a folder of that name here is another cache."""
    root = locations.resolve(name)
    if root != locations.resolve(path) and os.path.exists(root):
        from cacheapp.stores import discovery

        if discovery.at(root):
            raise BadInput(
                f"{name} names both a registered cache and a folder here. Write {path} or .{os.sep}{name} to say which."
            )


def require_trusted(name: str, is_trusted: bool) -> None:
    if not is_trusted:
        raise AccessDenied(
            f"The cache {name} is not trusted yet. An admin must read its audit and trust it.", "untrusted"
        )
