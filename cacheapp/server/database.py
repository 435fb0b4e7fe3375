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
def write_transaction() -> Iterator[None]:
    """A transaction that may read and then write. They run one at a time, on either engine.

    Neither hits nor writes of entries wait for one, so there are only a few a second.
    """
    with transaction.atomic():
        if is_postgres():
            _select_one("SELECT pg_advisory_xact_lock(%s, 0)", WRITING)
        yield


@contextmanager
def advisory_lock(lock: int, cache_id: int = 0) -> Iterator[None]:
    """Hold a lock that one node has at a time. With SQLite there is only one node."""
    if not is_postgres():
        yield
        return
    _select_one("SELECT pg_advisory_lock(%s, %s)", lock, cache_id)
    try:
        yield
    finally:
        advisory_unlock(lock, cache_id)


def try_advisory_locks(lock: int, cache_ids: list[int]) -> list[int]:
    """Take those of the locks that are free. They go with this thread's connection, and so with the node."""
    if not (is_postgres() and cache_ids):
        return cache_ids
    with connection.cursor() as cursor:
        cursor.execute("SELECT id FROM unnest(%s::int[]) AS id WHERE pg_try_advisory_lock(%s, id)", [cache_ids, lock])
        return [row[0] for row in cursor.fetchall()]


def advisory_unlock(lock: int, cache_id: int) -> None:
    if is_postgres():
        with suppress(DatabaseError):
            _select_one("SELECT pg_advisory_unlock(%s, %s)", lock, cache_id)


def release_connection() -> None:
    """Hand this thread's connection back to the pool, between pieces of work or before a long wait."""
    if is_postgres():
        connection.close()


def execute_many(sql: str, values: Sequence[Sequence[Any]]) -> None:
    """Run one statement for many rows. Building model instances would take most of the time."""
    if values:
        with connection.cursor() as cursor:
            cursor.executemany(sql, values)


def among(column: str, values: Sequence[int] | Sequence[str], *, indexed: bool = True) -> tuple[str, list[object]]:
    """SQL with one parameter however long the list. A plus sign keeps SQLite from using the column's index."""
    if is_postgres():
        return f"{column} = ANY(%s::{'text' if values and isinstance(values[0], str) else 'bigint'}[])", [list(values)]
    return f"{'' if indexed else '+'}{column} IN (SELECT value FROM json_each(%s))", [json.dumps(values)]


def scrub() -> None:
    """Empty SQLite's write-ahead log, which still holds pages as they were before a delete."""
    if not is_postgres():
        _select_one("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def bulk_load(*tables: str) -> Iterator[None]:
    """Rows arrive in key order, which is random order for every other index on them."""
    if is_postgres():
        yield
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {', '.join(tables)}")
        return
    usual = {name: _select_one(f"PRAGMA {name}") for name in _BULK_PRAGMAS}
    try:
        for name, value in _BULK_PRAGMAS.items():
            _select_one(f"PRAGMA {name}={value:d}")
        yield
    finally:
        for name, value in usual.items():
            _select_one(f"PRAGMA {name}={value:d}")


def without_nul(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: object) -> Any:
    """PostgreSQL's text cannot hold a NUL, and names and labels come from strangers. The indexer cleans its own."""
    if params and not many and isinstance(params, list | tuple):
        params = [each.replace("\0", "\ufffd") if isinstance(each, str) else each for each in params]
    return execute(sql, params, many, context)


def _select_one(sql: str, *params: int) -> Any:
    with connection.cursor() as cursor:
        row = cursor.execute(sql, params or None).fetchone()
    return row and row[0]
