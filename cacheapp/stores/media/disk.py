"""A cache's files in a folder."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from io import BufferedReader

from cacheapp import files
from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.stores.media.base import Info, Staged, T
from cacheapp.stores.media.lock import briefly, locked


class Disk:
    def __init__(self, root: str) -> None:
        self.root = root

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

    def files(self, folder: str) -> dict[str, Info]:
        return {child.name: _info(found) for child in self._children(folder) if (found := files.status(child.path))}

    def folders(self, folder: str) -> list[str]:
        return [child.name for child in self._children(folder) if files.is_folder(child.path)]

    @contextmanager
    def staged(self, path: str, chunks: Iterable[bytes], *, sync: bool = True) -> Iterator[Staged]:
        try:
            folder = self._made(path.rpartition("/")[0])
        except FileNotFoundError:
            os.makedirs(self.root, exist_ok=True)
            files.sync_folder(os.path.dirname(self.root))
            folder = self._made(path.rpartition("/")[0])
        target = self._full(path)
        with files.staged(target, chunks, sync=sync) as staged:
            yield Staged(partial(files.place, staged, target, is_ours=True), partial(os.replace, staged, target))
        if sync:
            files.sync_folder(folder)

    def move(self, names: Sequence[str], source: str, target: str) -> list[str]:
        old, new, moved = self._full(source), self._made(target), []
        for name in names:
            with suppress(FileNotFoundError):
                os.rename(os.path.join(old, name), os.path.join(new, name))
                moved.append(name)
        files.sync_folder(new)
        files.sync_folder(old)
        return moved

    def copy(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """Where there are no hard links, a file loses its old name. Callers are about to drop that anyway."""
        old, new = self._full(source), self._made(target)
        placed = [name for name in names if files.place(os.path.join(old, name), os.path.join(new, name))]
        files.sync_folder(new)
        return placed

    def delete(self, names: Sequence[str], folder: str) -> None:
        if names and self._reaches(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    os.unlink(self._full(f"{folder}/{name}"))
            files.sync_folder(self._full(folder))

    def delete_folder(self, folder: str) -> None:
        if self._reaches(folder):
            shutil.rmtree(self._full(folder))

    def drop_if_empty(self, folder: str) -> None:
        for each in [*(f"{folder}/{name}" for name in self.folders(folder)), folder]:
            with suppress(OSError):
                os.rmdir(self._full(each))

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.root)

    def briefly(self, work: Callable[[], T]) -> T:
        return briefly(self.root, work)

    def _full(self, path: str) -> str:
        return f"{self.root}{os.sep}{path}"

    def _made(self, folder: str) -> str:
        return files.make_folder(self.root, *folder.split("/"))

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
