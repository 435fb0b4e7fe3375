"""Reads a stranger's SQLite file: no byte changed, no file left beside it, and no trust in its schema."""

import os
import re
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_BYTES, MIB
from cacheapp.system import files

SIDE_FILES = ("-wal", "-journal")
QUERY_SECONDS = 10

_MAGIC = b"SQLite format 3\0"
# A reader of a file without a write-ahead log holds up its writer, so each query is short.
_CHUNK = 500
_COPY_TRIES = 5
_ALLOWED_FUNCTIONS = ("length", "typeof")


class Changing(Unusable):
    """The file's own tool is writing to it. A later read may work."""

    code = "uninspectable"


def is_database(path: str) -> bool:
    return files.head(path, len(_MAGIC)) == _MAGIC


def uri(path: PurePath) -> str:
    """SQLite refuses a URI that names a host, so that of a Windows share goes in the path."""
    return re.sub("^file://(?!/)", "file:////", path.as_uri())


def mark(path: str) -> tuple[int | None, ...]:
    return tuple(files.stamp_of(path + suffix) for suffix in ("", *SIDE_FILES))


class Database:
    """Every method raises `Unusable`. Text comes back as bytes, since it need not be valid."""

    def __init__(self, path: str) -> None:
        self._path, self._mark = path, mark(path)
        self._deadline = 0.0
        with ExitStack() as stack, self._explained():
            self._connection = connection = sqlite3.connect(
                self._address(stack), uri=True, timeout=2, check_same_thread=False
            )
            stack.callback(connection.close)
            connection.text_factory = bytes
            self._restrict("query_only=ON", "cache_size=-500")
            connection.set_authorizer(_authorise)
            self.close = stack.pop_all().close

    def has(self, name: str) -> bool:
        """Whether the schema has anything by this name, table or not."""
        with self._explained():
            return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE", name).fetchone())

    def columns(self, name: str) -> set[str]:
        """The names of a table's columns. A table that is not there has none."""
        with self._explained():
            return {row[1].decode("utf-8", "replace") for row in self._execute(f"PRAGMA table_xinfo({name})")}

    def require_table(self, name: str, columns: Collection[str]) -> None:
        """Refuse anything but a plain table.

        A view, a virtual table or a computed column could show us one thing and its tool another.
        """
        with self._explained():
            pages = self._execute("SELECT rootpage FROM sqlite_master WHERE name = ? COLLATE NOCASE", name).fetchone()
            if pages is None:
                raise Unusable(f"The database has no table {name}.", "wrong-shape")
            found = self._execute(f"PRAGMA table_xinfo({name})").fetchall() if pages[0] else []
        if {(column[1], column[6]) for column in found} != {(column.encode(), 0) for column in columns}:
            raise Unusable(f"{name} is not the plain table that the tool makes, so it was not read.", "uninspectable")

    def scan(self, table: str, columns: str) -> Iterator[tuple[int, tuple[Any, ...] | None]]:
        """Each row's id and columns, which are None if that row cannot be read."""
        first, count, careful = -(2**63), 0, False
        while first < 2**63:
            wanted = "_rowid_" if careful else f"_rowid_, {columns}"
            query = f"SELECT {wanted} FROM {table} NOT INDEXED WHERE _rowid_ >= ? ORDER BY _rowid_ LIMIT {_CHUNK}"
            start = first
            try:
                with self._explained():
                    for rowid, *values in self._execute(query, first):
                        if rowid < first:
                            raise Unusable("The database is damaged: its rows are out of order.", "uninspectable")
                        if (count := count + 1) > MAX_ARCHIVE_FILES:
                            raise Unusable(f"It has more than the limit of {MAX_ARCHIVE_FILES:,} rows.", "too-large")
                        first = rowid + 1
                        yield rowid, self.row_if_readable(table, columns, rowid) if careful else tuple(values)
            except Unusable as error:
                if careful or isinstance(error, Changing):
                    raise
                # One bad row fails the whole query, so the next rows are read one by one.
                careful = True
                continue
            if first == start:
                return
            careful = False

    def row(self, table: str, columns: str, rowid: int) -> tuple[Any, ...] | None:
        with self._explained():
            rows = self._execute(f"SELECT {columns} FROM {table} WHERE _rowid_ = ? LIMIT 1", rowid).fetchall()
        return tuple(rows[0]) if rows else None

    def row_if_readable(self, table: str, columns: str, rowid: int) -> tuple[Any, ...] | None:
        with suppress(Unusable):
            return self.row(table, columns, rowid)
        return None

    def _restrict(self, *pragmas: str) -> None:
        """Bound the size of values and the time of statements, and distrust the schema."""
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MIB // 8)
        self._connection.set_progress_handler(lambda: time.monotonic() > self._deadline, 10_000)
        for pragma in ("trusted_schema=OFF", "cell_size_check=ON", *pragmas):
            self._execute(f"PRAGMA {pragma}")

    def _execute(self, query: str, *values: object) -> sqlite3.Cursor:
        self._deadline = time.monotonic() + QUERY_SECONDS
        return self._connection.execute(query, values)

    def _address(self, stack: ExitStack) -> str:
        """Opened in the ordinary way, a file with a write-ahead log gains a -wal and a -shm beside it."""
        with files.opened(self._path) as file:
            header = file.read(20)
        if not header.startswith(_MAGIC):
            raise Unusable("It is not an SQLite database.")
        log, journal = (files.status(self._path + suffix) for suffix in SIDE_FILES)
        if any(found and not files.is_regular(found) for found in (log, journal)):
            raise Unusable("Its log or journal is a link or a device, not a file.", "uninspectable")
        if log and log.st_size:
            copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="cacheapp-")), "copy.db")
            _copy_with_log(self._path, copy)
            return uri(Path(copy))
        return uri(Path(self._path)) + ("?mode=ro&immutable=1" if log or 2 in header[18:] else "?mode=ro")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_TOOBIG:
                raise Unusable(f"It is larger than {BYTES_LIMIT}.", "too-large") from None
            if mark(self._path) != self._mark or self._mark[-1] is not None or "locked" in str(error):
                raise Changing("The database is being written to, or a write to it was interrupted.") from None
            # Its tool finds rows through an index, and may reach those that a scan cannot.
            raise Unusable(f"The database cannot be read in full: {error!s:.200}.", "uninspectable") from None


def _authorise(action: int, first: str | None, second: str | None, database: str | None, view: str | None) -> int:
    plain = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_PRAGMA)
    allowed = plain or (action == sqlite3.SQLITE_FUNCTION and second in _ALLOWED_FUNCTIONS)
    return sqlite3.SQLITE_OK if allowed and view is None else sqlite3.SQLITE_DENY


def _copy_with_log(path: str, copy: str) -> None:
    """The two copies agree unless the log was started afresh between them, which gives it a new header."""
    log = f"{path}-wal"
    for _ in range(_COPY_TRIES):
        before = files.head(log, 32)
        with suppress(FileNotFoundError):
            # With no log, the tool has just closed the database. A log from an earlier try must not stay.
            Path(f"{copy}-wal").unlink(missing_ok=True)
            for suffix in ("", "-wal") if before else ("",):
                with files.opened(path + suffix) as source, open(copy + suffix, "wb") as target:
                    if os.fstat(source.fileno()).st_size > MAX_ARCHIVE_BYTES:
                        limit = f"the limit of {MAX_ARCHIVE_BYTES >> 30} GiB for one with an open log"
                        raise Unusable(f"The database is past {limit}. Stop its tool first.", "too-large")
                    shutil.copyfileobj(source, target, MIB)
            if files.head(log, 32) == before:
                return
    raise Changing("The database is being written to faster than it can be copied.")


class Databases:
    """The databases of one cache, each opened when it is first needed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._open: dict[str, Database] = {}

    def __getitem__(self, path: str) -> Database:
        if path not in self._open:
            try:
                self._open[path] = Database(os.path.join(self._folder, path))
            except FileNotFoundError:
                raise Unusable("The database has gone.") from None
        return self._open[path]

    def with_side_files(self, path: str) -> list[str]:
        sides = [path + suffix for suffix in SIDE_FILES]
        return [path, *(side for side in sides if files.head(os.path.join(self._folder, side), 1))]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
