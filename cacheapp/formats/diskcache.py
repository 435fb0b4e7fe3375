"""The container of DSPy, LiteLLM and AG2: rows in `cache.db`, with large values in files beside it."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.formats import interface, layout, pickles, sqlite
from cacheapp.formats.interface import Container, EntryBytes, EntryRef, Problem
from cacheapp.formats.pickles import Expected, Unpickled, arrays
from cacheapp.formats.pickles.machine import NPY_MAGIC
from cacheapp.formats.rows import RowEditor
from cacheapp.formats.sqlite_writer import Row, Table
from cacheapp.system import files

DATABASE = "cache.db"

_TABLE = "Cache"
_COLUMNS = "rowid key raw store_time expire_time access_time access_count tag size mode filename value".split()  # noqa: SIM905
# SQLite knows a blob's length without reading it, so a listing reads no value.
_LISTED = "key, raw, store_time, expire_time, mode, filename, CASE typeof(value) WHEN 'blob' THEN length(value) END"
_SIDE_FILE = re.compile(rb"([0-9a-f]{2})[/\\]([0-9a-f]{2})[/\\]([0-9a-f]{28}\.val)").fullmatch
_PICKLE_MODE = 4


def first_keys(folder: str) -> list[tuple[bytes, bool]] | None:
    """A few keys, and whether each is a pickle. None if the folder is no diskcache; none if it cannot be read."""
    path = os.path.join(folder, DATABASE)
    if not sqlite.is_database(path):
        return None
    with suppress(Unusable, OSError), closing(sqlite.Database(path)) as database:
        if not database.has(_TABLE):
            return None
        database.require_table(_TABLE, _COLUMNS)
        return [(_as_bytes(row[0]), not row[1]) for _, row in islice(database.scan(_TABLE, "key, raw"), 50) if row]
    return []


def read(stored: EntryBytes, expected: Expected) -> tuple[Unpickled, Unpickled]:
    """The key and the value, each read as diskcache would."""
    key, raw, mode = stored.columns
    data = stored.data or b""
    unpickled_key = _plain(key) if raw else pickles.read(key, expected)
    if mode != _PICKLE_MODE:
        return unpickled_key, _plain(data)
    if expected.arrays and data.startswith(NPY_MAGIC):
        return unpickled_key, Unpickled(arrays.read(data), [], frozenset())
    return unpickled_key, pickles.read(data, expected)


class DiskCache(Container):
    def __init__(self, format: str, root: str, folders: Iterable[str] = ("",)) -> None:
        """`folders` are those under `root` that have a database."""
        self.problems: dict[str, Problem] = {}
        self.unfinished = False
        self._format, self._root = format, root
        self._paths = [posixpath.join(folder, DATABASE) for folder in folders]
        self._databases = sqlite.Databases(root)

    def change_stamp(self) -> int:
        return interface.stamp([sqlite.mark(os.path.join(self._root, path)) for path in self._paths])

    def slots(self) -> Iterator[EntryRef]:
        for path in self._paths:
            try:
                self._databases[path].require_table(_TABLE, _COLUMNS)
                for rowid, row in self._databases[path].scan(_TABLE, _LISTED):
                    place = f"{path}#{rowid}"
                    key = place.encode() if row is None else _as_bytes(row[0])
                    yield EntryRef(interface.short_key(key), _stamp(self._root, path, rowid, row), place)
            except Unusable as error:
                self.problems[path] = error.code, str(error)
                self.unfinished |= isinstance(error, sqlite.Changing)

    def load(self, slot: EntryRef) -> EntryBytes | None:
        path, _, rowid = slot.place.rpartition("#")
        stored = EntryBytes(self._format, slot.key, path, slot.stamp, 0, None, place=slot.place)
        try:
            row = self._databases[path].row(_TABLE, f"{_LISTED}, value", int(rowid))
            if row is None:
                return None
            key, raw, stored_at, expires, mode, filename, _, value = row
            stored = stored._replace(
                stamp=_stamp(self._root, path, int(rowid), row[:-1]),
                time=interface.moment(stored_at),
                expires=interface.moment(expires),
                columns=(_as_bytes(key), raw, mode),
            )
            # As in diskcache, a pickle is read from the row if there is a value, and else from the file.
            if filename is None or (mode in (1, _PICKLE_MODE) and value is not None):
                data: bytes | None = _as_bytes(value)
            else:
                stored = stored._replace(path=_side_file(self._root, path, filename))
                data = files.read(os.path.join(self._root, stored.path))
            if data is None:
                raise Unusable("The file that holds its value is missing.")
        except sqlite.Changing:
            return None
        except Unusable as error:
            return stored._replace(problem=(error.code, str(error)))
        return stored._replace(size=len(data), data=data)

    def files(self) -> Iterator[str]:
        for path in self._paths:
            yield from self._databases.with_side_files(path)
            with suppress(Unusable):
                self._databases[path].require_table(_TABLE, _COLUMNS)
                for _, row in self._databases[path].scan(_TABLE, "filename"):
                    with suppress(Unusable):
                        if row and row[0] is not None:
                            yield _side_file(self._root, path, row[0])

    def close(self) -> None:
        self._databases.close()


class DiskcacheEditor(RowEditor):
    """The table's own triggers keep diskcache's count and size right."""

    tables = (Table(_TABLE, tuple(_COLUMNS), ("key", "raw"), _LISTED),)

    def __init__(self, folders: Callable[[str], Iterable[str]] = lambda root: ("",), caveat: str = "") -> None:
        self._folders, self.caveat = folders, caveat

    def databases(self, root: str) -> list[str]:
        return [os.path.join(root, folder, DATABASE) for folder in self._folders(root)]

    def locate(self, root: str, part: str) -> tuple[str, Table]:
        return os.path.join(root, *part.split("/")), self.tables[0]

    def stamp(self, root: str, part: str, rowid: int, listed: Row | None) -> int:
        return _stamp(root, part, rowid, listed)

    def value_file(self, root: str, part: str, row: Row) -> str | None:
        with suppress(Unusable):
            return _side_file(root, part, row[self.tables[0].data_columns.index("filename")])
        return None


def empty_is_ag2s(folder: str) -> bool:
    """Whether a diskcache with no key to go by is AG2's, which names its folder for a seed, or LiteLLM's."""
    if layout.was_changed_as(folder, "litellm"):
        return False
    return layout.was_changed_as(folder, "ag2") or os.path.basename(folder).isdigit()


def _stamp(root: str, path: str, rowid: int, row: tuple[Any, ...] | None) -> int:
    side = None
    if row and row[5] is not None:
        with suppress(Unusable, OSError):
            side = files.stamp_of(os.path.join(root, _side_file(root, path, row[5])))
    return interface.stamp(path, rowid, row and row[1:], side)


def _side_file(root: str, database: str, filename: object) -> str:
    """Whoever wrote the row chose the name, and diskcache would open any path at all."""
    match = _SIDE_FILE(filename) if isinstance(filename, bytes) else None
    if match is None:
        raise Unusable("Its value is said to be in a file that is not the cache's own.", "uninspectable")
    path = posixpath.dirname(database)
    for part in match.groups():
        found = files.status(os.path.join(root, path))
        if path and found and files.is_link(found):
            raise Unusable("Its value is behind a link, which cacheapp never follows.", "symlink")
        path = posixpath.join(path, part.decode())
    return path


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else b"" if value is None else str(value).encode()


def _plain(data: bytes) -> Unpickled:
    text = data.decode("utf-8", "replace")
    return Unpickled(text, [text], frozenset())
