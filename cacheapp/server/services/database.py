"""Where SQLite and PostgreSQL differ: transactions, locks between nodes, and a few pieces of SQL."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import DatabaseError, connection, transaction

# The first half of each of PostgreSQL's advisory locks. The second is a cache's id, or 0.
WRITING, INDEXING, WATCHING, MIGRATING = range(0x63610001, 0x63610005)

_BULK_PRAGMAS = {"cache_size": -48_000, "wal_autocheckpoint": 15_000}


def is_postgres() -> bool:
    return connection.vendor == "postgresql"


@contextmanager
def writing() -> Iterator[None]:
    """A transaction that may read and then write. They run one at a time, on either engine.

    Neither hits nor writes of entries wait for one, so there are only a few a second.
    """
    with transaction.atomic():
        if is_postgres():
            _ask("SELECT pg_advisory_xact_lock(%s, 0)", WRITING)
        yield


@contextmanager
def alone(lock: int, cache_id: int = 0) -> Iterator[None]:
    """One node at a time. With SQLite there is only one."""
    if not is_postgres():
        yield
        return
    _ask("SELECT pg_advisory_lock(%s, %s)", lock, cache_id)
    try:
        yield
    finally:
        release(lock, cache_id)


def claim(lock: int, cache_id: int) -> bool:
    """Take a lock if it is free. It goes with this thread's connection, and so with the node."""
    return not is_postgres() or bool(_ask("SELECT pg_try_advisory_lock(%s, %s)", lock, cache_id))


def release(lock: int, cache_id: int) -> None:
    if is_postgres():
        with suppress(DatabaseError):
            _ask("SELECT pg_advisory_unlock(%s, %s)", lock, cache_id)


def rest() -> None:
    """Between pieces of work, or before a long wait: hand this thread's connection back, and drop a broken one."""
    if is_postgres():
        connection.close()


def execute_many(sql: str, values: Sequence[Sequence[Any]]) -> None:
    """For writes by the thousand, where building model instances would take most of the time."""
    if values:
        with connection.cursor() as cursor:
            cursor.executemany(sql, values)


def among(column: str, ids: Sequence[int], *, indexed: bool = True) -> tuple[str, list[object]]:
    """SQL with one parameter however long the list. A plus sign keeps SQLite from using the column's index."""
    if is_postgres():
        return f"{column} = ANY(%s::bigint[])", [list(ids)]
    return f"{'' if indexed else '+'}{column} IN (SELECT value FROM json_each(%s))", [json.dumps(ids)]


def scrub() -> None:
    """Empty SQLite's write-ahead log, which still holds pages as they were before a delete."""
    if not is_postgres():
        _ask("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def bulk_load(*tables: str) -> Iterator[None]:
    """Rows arrive in key order, which is random order for every other index on them."""
    if is_postgres():
        yield
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {', '.join(tables)}")
        return
    usual = {name: _ask(f"PRAGMA {name}") for name in _BULK_PRAGMAS}
    try:
        for name, value in _BULK_PRAGMAS.items():
            _ask(f"PRAGMA {name}={value:d}")
        yield
    finally:
        for name, value in usual.items():
            _ask(f"PRAGMA {name}={value:d}")


def without_nul(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: object) -> Any:
    """PostgreSQL's text cannot hold a NUL, and names and labels come from strangers. The indexer cleans its own."""
    if params and not many and isinstance(params, list | tuple):
        params = [each.replace("\0", "\ufffd") if isinstance(each, str) else each for each in params]
    return execute(sql, params, many, context)


def _ask(sql: str, *params: int) -> Any:
    with connection.cursor() as cursor:
        row = cursor.execute(sql, params or None).fetchone()
    return row and row[0]
