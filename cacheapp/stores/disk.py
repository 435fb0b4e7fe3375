"""A harnessr cache's files in a folder."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from io import BufferedReader, FileIO
from typing import NamedTuple

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes, Problem, moment
from cacheapp.stores.medium import Info, Staged, T
from cacheapp.stores.reader import Reader, Size
from cacheapp.system import disks, files, writing
from cacheapp.system.locks import locked, run_under_lock


class Disk:
    is_on_disk = True

    def __init__(self, root: str) -> None:
        self.root = root

    def reader(self, folder: str = "") -> Reader:
        return FolderReader(self._full(folder) if folder else self.root)

    def exists(self) -> bool:
        return os.path.isdir(self.root)

    def info(self, path: str) -> Info | None:
        found = files.status(self._full(path))
        return _info(found) if found and self._reaches(path.rpartition("/")[0]) else None

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes | None:
        return files.read(self._full(path), limit) if self._enter(path.rpartition("/")[0]) else None

    def open(self, path: str, limit: int) -> BufferedReader | None:
        opened = files.open_file(self._full(path)) if self._reaches(path.rpartition("/")[0]) else None
        if opened is None:
            return None
        if opened[1].st_size > limit:
            os.close(opened[0])
            files.check_size(opened[1].st_size, limit)
        return open(opened[0], "rb")

    def files(self, folder: str, prefix: str = "") -> dict[str, Info]:
        chosen = (child for child in self._children(folder) if child.name.startswith(prefix))
        return {child.name: _info(found) for child in chosen if (found := files.status(child.path))}

    def folders(self, folder: str) -> list[str]:
        return [child.name for child in self._children(folder) if files.is_folder(child.path)]

    @contextmanager
    def staged(self, path: str, chunks: Iterable[bytes], *, sync: bool = True) -> Iterator[Staged]:
        folder, target = self._made_with_root(path.rpartition("/")[0]), self._full(path)
        with writing.staged(target, chunks, sync=sync) as staged:

            def replace_if(known: Info) -> bool:
                writing.when_not_in_use(os.replace, staged, target)
                return True

            yield Staged(
                partial(writing.place, staged, target, is_ours=True),
                partial(writing.when_not_in_use, os.replace, staged, target),
                replace_if,
            )
        if sync:
            writing.sync_folder(folder)

    def open_to_append(self, path: str) -> FileIO:
        self._made_with_root(path.rpartition("/")[0])
        return writing.open_to_append(self._full(path))

    def move(self, names: Sequence[str], source: str, target: str) -> list[str]:
        old, new, moved = self._full(source), self._made(target), []
        for name in names:
            with suppress(FileNotFoundError):
                writing.when_not_in_use(os.rename, os.path.join(old, name), os.path.join(new, name))
                moved.append(name)
        writing.sync_folder(new)
        writing.sync_folder(old)
        return moved

    def copy(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """Link files into a folder, or move them where there are no hard links. Callers drop the old names."""
        old, new = self._full(source), self._made(target)
        placed = [name for name in names if writing.place(os.path.join(old, name), os.path.join(new, name))]
        writing.sync_folder(new)
        return placed

    def delete(self, names: Sequence[str], folder: str) -> None:
        if names and self._reaches(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    writing.when_not_in_use(os.unlink, self._full(f"{folder}/{name}"))
            writing.sync_folder(self._full(folder))

    def delete_folder(self, folder: str) -> None:
        if self._reaches(folder):
            shutil.rmtree(self._full(folder))

    def drop_if_empty(self, folder: str) -> None:
        for each in [*(f"{folder}/{name}" for name in self.folders(folder)), folder]:
            with suppress(OSError):
                os.rmdir(self._full(each))

    def disk_bytes(self, folder: str = "") -> int:
        if folder:
            return disks.disk_bytes(self._full(folder)) if self._reaches(folder) else 0
        found = files.status(self.root)
        return sum(
            map(self.disk_bytes, [*layout.shards(self.root), layout.OWN]), disks.allocated(found) if found else 0
        )

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.root)

    def run_under_lock(self, work: Callable[[], T]) -> T:
        return run_under_lock(self.root, work)

    def _full(self, path: str) -> str:
        return f"{self.root}{os.sep}{path}"

    def _made(self, folder: str) -> str:
        return writing.make_folder(self.root, *folder.split("/"))

    def _made_with_root(self, folder: str) -> str:
        try:
            return self._made(folder)
        except FileNotFoundError:
            writing.make_root(self.root)
            return self._made(folder)

    def _children(self, folder: str) -> list[os.DirEntry[str]]:
        return files.children(self._full(folder)) if self._reaches(folder) else []

    def _enter(self, folder: str) -> bool:
        """Whether the folder is there. Raises `Unusable` if the way to it leads through a link."""
        path = self.root
        for name in folder.split("/"):
            found = files.status(path := f"{path}{os.sep}{name}")
            if found is None:
                return False
            if files.is_link(found):
                raise Unusable("Its folder is a link, which cacheapp never follows.", "symlink")
        return True

    def _reaches(self, folder: str) -> bool:
        with suppress(Unusable):
            return self._enter(folder)
        return False


def _info(found: os.stat_result) -> Info:
    return Info(found.st_size, found.st_mtime, files.stamp(found), stat.S_ISDIR(found.st_mode))


class EntryFile(NamedTuple):
    """An entry file that is yet to be read. Whoever makes one has checked that its shard is a real folder."""

    root: str
    key: str

    def load(self) -> EntryBytes | None:
        path, data, problem = layout.entry_path(self.root, self.key), None, None
        try:
            data, status = files.read_with_status(path) or (None, None)
        except Unusable as error:
            problem, status = (error.code, str(error)), files.status(path)
        except OSError as error:
            problem, status = ("uninspectable", f"It cannot be read: {error.strerror}."), files.status(path)
        if status is None:
            return None
        facts = layout.relative_path(self.key), files.stamp(status), status.st_size
        return EntryBytes(harnessr.FORMAT.name, self.key, *facts, data, problem, time=moment(status.st_mtime))


class FolderReader(Reader):
    """Always sees the folder as it is now."""

    def change_stamps(self) -> dict[str, int | None]:
        """Adding, removing or renaming a file changes its folder's time."""
        names = filter(layout.is_shard, os.listdir(self.root) if os.path.isdir(self.root) else ())
        return dict.fromkeys(layout.SHARDS) | {name: files.stamp_of(f"{self.root}{os.sep}{name}") for name in names}

    def shards(self) -> list[str]:
        return layout.shards(self.root)

    def keys(self, shard: str) -> list[str]:
        return sorted(layout.entry_files(self.root, shard))

    def stamps(self, shard: str) -> dict[str, int | None]:
        return {key: files.stamp_of(file.path) for key, file in layout.entry_files(self.root, shard).items()}

    def stamps_of(self, keys: Sequence[str]) -> dict[str, int | None]:
        shards = set(self.shards())
        found = ((key, files.status(layout.entry_path(self.root, key))) for key in keys if key[:2] in shards)
        return {key: files.stamp(status) for key, status in found if status and not stat.S_ISDIR(status.st_mode)}

    def pending(self, keys: Iterable[str]) -> Iterator[EntryFile]:
        return (EntryFile(self.root, key) for key in keys)

    def holds(self, key: str) -> bool:
        found = Disk(self.root).info(layout.relative_path(key))
        return found is not None and not found.is_folder

    def is_current(self, key: str, stamp: int) -> bool:
        return files.stamp_of(layout.entry_path(self.root, key)) == stamp

    def is_back(self, key: str) -> bool:
        return self.holds(key)

    @property
    def problems(self) -> Mapping[str, Problem]:
        links = (child.name for child in files.children(self.root) if child.is_symlink())
        return dict.fromkeys(filter(layout.is_shard, links), ("symlink", "It is a link, which cacheapp never follows."))

    def size(self) -> Size:
        entries = total = 0
        for shard in self.shards():
            for file in layout.entry_files(self.root, shard).values():
                with suppress(FileNotFoundError):
                    total += file.stat(follow_symlinks=False).st_size
                    entries += 1
        return Size(entries, total)

    def file_sha256(self, path: str) -> str | None:
        return files.sha256(os.path.join(self.root, path))
