"""Changes rows in a stranger's SQLite file, under SQLite's own locks and with no trust in its schema."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.formats import sqlite
from cacheapp.system import files, writing

LOCK_SECONDS = 10.0

Row = tuple[Any, ...]

_MAX_ROW = 512 * MIB
_SLOWEST_REWRITE = MIB
"""Bytes a second."""
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
_STATEMENTS = {
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_PRAGMA, sqlite3.SQLITE_TRANSACTION),
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_DELETE, sqlite3.SQLITE_FUNCTION),
}
# All that diskcache's triggers do, to keep its count and its size.
_TRIGGER_ACTIONS = {
    (sqlite3.SQLITE_UPDATE, "Settings", "value"),
    (sqlite3.SQLITE_READ, "Settings", "value"),
    (sqlite3.SQLITE_READ, "Settings", "key"),
    (sqlite3.SQLITE_READ, "Cache", "size"),
}


class Table(NamedTuple):
    name: str
    columns: tuple[str, ...]
    request: tuple[str, ...]
    """The columns by which its tool looks a reply up."""
    listed: str
    """What a listing selects."""

    @property
    def data_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if name != "rowid")


class _Text(bytes):
    """A text value. It need not be valid, and must not go back in as a blob."""


class Writer(sqlite.Database):
    """An existing database, opened as its tool opens it. Every method raises `Unusable`."""

    def __init__(self, path: str) -> None:
        self._path, self._deadline = path, 0.0
        self._refused_trigger: str | None = None
        _check_files(path)
        with ExitStack() as stack, self._explained():
            address = f"{sqlite.uri(Path(path))}?mode=rw"
            self._connection = sqlite3.connect(address, uri=True, timeout=LOCK_SECONDS, isolation_level=None)
            stack.callback(self._connection.close)
            self._restrict("secure_delete=ON", "synchronous=FULL")
            self._connection.text_factory = _Text
            self._connection.set_authorizer(self._authorise)
            # The first read rolls back whatever a killed writer left unfinished.
            self._execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
            self.close = stack.pop_all().close

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the database's write lock, and commit unless the block fails."""
        self._run("BEGIN IMMEDIATE")
        try:
            yield
        except BaseException:
            self._connection.rollback()
            raise
        self._run("COMMIT")

    def whole_row(self, table: Table, rowid: int) -> Row:
        return self._run(f"SELECT {', '.join(table.data_columns)} FROM {table.name} WHERE _rowid_ = ?", rowid)[0]

    def answering(self, table: Table, row: Row, most: int) -> list[Row]:
        """Rows for the same request as `row`."""
        marks, values = _bound([row[table.data_columns.index(name)] for name in table.request])
        where = " AND ".join(f"{name} IS {mark}" for name, mark in zip(table.request, marks, strict=True))
        return self._run(
            f"SELECT {', '.join(table.data_columns)} FROM {table.name} WHERE {where} LIMIT {most}", *values
        )

    def insert(self, table: Table, rowid: int, row: Row) -> None:
        """Add a row, under `rowid` if that is free. It replaces none, whatever the schema says of conflicts."""
        marks, values = _bound([None if self.row(table.name, "1", rowid) else rowid, *row])
        columns = ", ".join(table.data_columns)
        self._run(f"INSERT OR ABORT INTO {table.name} (_rowid_, {columns}) VALUES ({', '.join(marks)})", *values)

    def delete(self, table: Table, rowid: int) -> None:
        self._run(f"DELETE FROM {table.name} WHERE _rowid_ = ?", rowid)

    def scrub(self) -> None:
        """Rewrite the file and empty its log, since unused space in both can hold deleted text."""
        size = sum(found.st_size for suffix in ("", "-wal") if (found := files.status(self._path + suffix)))
        # VACUUM fires no trigger, and works through statements that the authoriser would refuse.
        self._connection.set_authorizer(None)
        try:
            self._run("VACUUM", extra_seconds=size / _SLOWEST_REWRITE)
            ((is_busy, *_),) = self._run("PRAGMA wal_checkpoint(TRUNCATE)", extra_seconds=size / _SLOWEST_REWRITE)
        finally:
            self._connection.set_authorizer(self._authorise)
        if is_busy:
            raise sqlite.Changing("Another program is reading the database, so its log cannot be emptied.")

    def _run(self, statement: str, *values: object, extra_seconds: float = 0) -> list[Row]:
        """Run a statement that may touch a row too large to be read as an entry. Such a row must be removable."""
        self._deadline = time.monotonic() + sqlite.QUERY_SECONDS + LOCK_SECONDS + extra_seconds
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_ROW)
        try:
            with self._explained():
                return self._connection.execute(statement, values).fetchall()
        finally:
            self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)

    def _authorise(self, action: int, first: str | None, second: str | None, _: str | None, trigger: str | None) -> int:
        if trigger is None:
            return sqlite3.SQLITE_OK if action in _STATEMENTS else sqlite3.SQLITE_DENY
        if (action, first, second) in _TRIGGER_ACTIONS:
            return sqlite3.SQLITE_OK
        self._refused_trigger = trigger
        return sqlite3.SQLITE_DENY

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if self._refused_trigger is not None:
                raise Unusable(f"It has the trigger {self._refused_trigger!r:.60}, which is not its tool's.") from None
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_TOOBIG:
                raise Unusable(f"A row is past the limit of {_MAX_ROW // MIB} MiB.", "too-large") from None
            if "locked" in str(error):
                raise sqlite.Changing("Another program keeps the database locked. Try again.") from None
            raise Unusable(f"SQLite says: {error!s:.200}.") from None


def create(path: str, tables: Sequence[Table], mode: int) -> None:
    """Make a database that appears whole or not at all. Its columns have no type, so no value is converted."""
    with writing.staged(path, [], mode=mode) as staged:
        try:
            with closing(sqlite3.connect(staged)) as connection:
                connection.execute("PRAGMA journal_mode=OFF")
                for table in tables:
                    columns = (f"{name} INTEGER PRIMARY KEY" if name == "rowid" else name for name in table.columns)
                    connection.execute(f"CREATE TABLE {table.name} ({', '.join(columns)})")
                    connection.execute(f"CREATE INDEX by_{table.name} ON {table.name} ({', '.join(table.request)})")
        except sqlite3.Error as error:
            raise Unusable(f"SQLite says: {error!s:.200}.") from None
        writing.place(staged, path, is_ours=True)
    writing.sync_folder(os.path.dirname(path))


def _check_files(path: str) -> None:
    """SQLite follows links, and deletes any file that a journal names as its super-journal."""
    if not sqlite.is_database(path):
        raise Unusable("It is missing, or is not an SQLite database.")
    for suffix in (*sqlite.SIDE_FILES, "-shm"):
        if (found := files.status(path + suffix)) and not files.is_regular(found):
            raise Unusable("Its log or journal is a link or a device, not a file.")
    if opened := files.open_file(f"{path}-journal"):
        with open(opened[0], "rb") as journal:
            journal.seek(max(0, opened[1].st_size - len(_JOURNAL_MAGIC)))
            if journal.read(len(_JOURNAL_MAGIC)) == _JOURNAL_MAGIC:
                raise Unusable("Its journal names another file, as none of its tool's does.")


def _bound(values: Sequence[object]) -> tuple[list[str], list[object]]:
    """Placeholders and parameters that give each value the type that it was read with."""
    marks, bound = [], []
    for value in values:
        mark = "?"
        if isinstance(value, _Text):
            try:
                value = value.decode()
            except UnicodeDecodeError:
                mark = "CAST(? AS TEXT)"
        marks.append(mark)
        bound.append(value)
    return marks, bound
