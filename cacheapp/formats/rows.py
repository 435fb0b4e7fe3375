"""Moves entries that are rows of SQLite, with the files that hold their large values."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MIB
from cacheapp.formats import sqlite, sqlite_writer
from cacheapp.formats.interface import MovableEntry, Moved, by_request
from cacheapp.formats.sqlite_writer import Row, Table, Writer
from cacheapp.system import files, writing


class RowEditor(ABC):
    """An `Editor` for caches whose places are `PART#ROWID`."""

    # The tool waits while a transaction is open, so each is short.
    at_once = 500
    caveat = ""
    tables: Sequence[Table]

    @abstractmethod
    def databases(self, root: str) -> list[str]:
        """The full paths of a cache's databases."""

    @abstractmethod
    def locate(self, root: str, part: str) -> tuple[str, Table]:
        """The full path of a part's database, and its table."""

    @abstractmethod
    def stamp(self, root: str, part: str, rowid: int, listed: Row | None) -> int:
        """The stamp that a listing would give the row now."""

    def value_file(self, root: str, part: str, row: Row) -> str | None:
        """The file that holds a row's value, relative to the cache."""
        return None

    def part(self, slot: MovableEntry) -> str:
        return slot.place.rpartition("#")[0]

    def move(self, source: str, target: str | None, slots: Sequence[MovableEntry], *, into_trash: bool) -> Moved:
        part, moved = self.part(slots[0]), Moved([], [])
        path, table = self.locate(source, part)
        with ExitStack() as outer:
            old = _locked(outer, path, table)
            emptied: list[str] = []
            # The copies are committed, at the end of this block, before the rows' deletion is.
            with ExitStack() as inner:
                new = None
                if target is not None:
                    if into_trash:
                        self._make_like(path, target, part)
                    new = _locked(inner, self.locate(target, part)[0], table)
                for group in by_request(slots):
                    if not all(self._is_current(old, table, source, slot) for slot in group):
                        continue
                    rows = {_rowid(slot): old.whole_row(table, _rowid(slot)) for slot in group}
                    values = list(filter(None, (self.value_file(source, part, row) for row in rows.values())))
                    if new and target and not _add_rows(new, table, rows):
                        moved.in_the_way.extend(group)
                        continue
                    for value in values if target else ():
                        _copy_file(source, str(target), value)
                    for rowid in rows:
                        old.delete(table, rowid)
                    moved.done.extend(group)
                    emptied += values
            # Before the commit, so that a kill leaves a row that misses, and never text that no row leads to.
            for value in emptied:
                _delete_file(source, value)
        return moved

    def recover(self, root: str) -> None:
        for path in self.databases(root):
            if files.status(f"{path}-journal"):
                # One that cannot be opened is reported by the listing that follows.
                with suppress(Unusable):
                    Writer(path).close()

    def scrub(self, root: str) -> list[str]:
        failures = []
        for path in filter(sqlite.is_database, self.databases(root)):
            try:
                with closing(Writer(path)) as database:
                    database.scrub()
            except Unusable as error:
                failures.append(f"Deleted text may remain in {path}. {error}")
        return failures

    def _is_current(self, database: Writer, table: Table, root: str, slot: MovableEntry) -> bool:
        """Whether the row is still the one that was listed. SQLite gives a deleted row's id to the next."""
        if not database.row(table.name, "1", _rowid(slot)):
            return False
        listed = database.row_if_readable(table.name, table.listed, _rowid(slot))
        return self.stamp(root, self.part(slot), _rowid(slot), listed) == slot.stamp

    def _make_like(self, original: str, target: str, part: str) -> None:
        path = self.locate(target, part)[0]
        if not files.status(path):
            writing.make_folder(*os.path.split(os.path.dirname(path)))
            sqlite_writer.create(path, self.tables, stat.S_IMODE(os.stat(original).st_mode) | stat.S_IWUSR)


def _rowid(slot: MovableEntry) -> int:
    return int(slot.place.rpartition("#")[2])


def _locked(stack: ExitStack, path: str, table: Table) -> Writer:
    if not files.is_folder(os.path.dirname(path)):
        raise Unusable(f"{os.path.dirname(path)} is missing, or is a link.")
    try:
        database = stack.enter_context(closing(Writer(path)))
        stack.enter_context(database.transaction())
        database.require_table(table.name, table.columns)
    except Unusable as error:
        raise Unusable(f"{path} cannot be changed. {error}", error.code) from None
    return database


def _add_rows(database: Writer, table: Table, rows: dict[int, Row]) -> bool:
    """Add one request's rows, unless others answer it. The same rows are there after an interrupted move."""
    if there := database.answering(table, next(iter(rows.values())), len(rows) + 1):
        return set(there) == set(rows.values())
    for rowid, row in rows.items():
        database.insert(table, rowid, row)
    return True


def _copy_file(source: str, target: str, path: str) -> None:
    *folders, name = path.split("/")
    old, found = os.path.join(source, path), files.status(os.path.join(source, path))
    if found is None or not files.is_regular(found):
        return
    folder = writing.make_folder(target, *folders)
    new = os.path.join(folder, name)
    try:
        os.link(old, new)
    except FileExistsError:
        if files.sha256(old) != files.sha256(new):
            raise Unusable(f"Another file is in the way at {new}.") from None
    except OSError:
        with (
            files.opened(old) as file,
            writing.staged(new, iter(partial(file.read, MIB), b""), mode=stat.S_IMODE(found.st_mode)) as staged,
        ):
            writing.place(staged, new, is_ours=True)
    writing.sync_folder(folder)


def _delete_file(root: str, path: str) -> None:
    full = os.path.join(root, path)
    if not files.is_folder(full):
        with suppress(FileNotFoundError, NotADirectoryError):
            writing.when_not_in_use(os.unlink, full)
    # diskcache's own check objects to an empty folder.
    with suppress(OSError):
        os.rmdir(folder := os.path.dirname(full))
        os.rmdir(os.path.dirname(folder))
