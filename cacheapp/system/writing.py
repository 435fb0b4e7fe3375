"""Makes files and folders so that a crash leaves none half written, and a team that shares a folder can use them."""

import errno
import itertools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO

from cacheapp.core.errors import Unavailable, Unusable
from cacheapp.core.limits import MIB
from cacheapp.system.files import BINARY, READ_FLAGS, is_folder, is_link, is_regular, read, status
from cacheapp.system.os_errors import DISK_FULL

OWN_FOLDER = ".cacheapp"
"""The folder for cacheapp's own files inside a cache."""
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY
_APPEND = READ_FLAGS | os.O_WRONLY | os.O_CREAT | os.O_APPEND
_RUN, _staged = os.urandom(4).hex(), itertools.count()
_PAUSES_IF_IN_USE = [0.002 * 2**number for number in range(10)] if sys.platform == "win32" else []
_GIT_IGNORE = b"/*\n!/.gitattributes\n!/.gitignore\n!/SHA256SUMS\n!/runs/\n*.tmp-*\n"
_GIT_FILES = {".gitignore": _GIT_IGNORE + b"!/pins/\n!/tombstones/\n!/versions/\n", ".gitattributes": b"* -text\n"}


def make_folder(root: str, *names: str) -> str:
    """Make `root/names...` level by level, refusing to pass through a link."""
    path = root
    for name in names:
        parent, path = path, os.path.join(path, name)
        if is_folder(path):
            continue
        with suppress(FileExistsError):
            os.mkdir(path)
            follow_group(path)
            if name == OWN_FOLDER:
                write_git_files(path)
        if not is_folder(path):
            raise Unavailable(f"{path} is a link or a file, not a folder. Move it away.", "read-only")
        sync_folder(parent)
    return path


def make_root(path: str) -> None:
    """Make a cache's own folder, and those above it."""
    parent, name = os.path.split(path)
    if not os.path.isdir(parent):
        make_root(parent)
    make_folder(os.path.realpath(parent), name)


def follow_group(path: str) -> None:
    """In a folder that its group may write to, give the group the same rights on what we made, whatever the umask."""
    with suppress(OSError):
        folder = os.stat(os.path.dirname(path))
        if folder.st_mode & stat.S_IWGRP and sys.platform != "win32":
            own = os.lstat(path)
            wanted = folder.st_mode & (0o2070 if stat.S_ISDIR(own.st_mode) else 0o060)
            if own.st_gid == folder.st_gid and wanted & ~own.st_mode and not is_link(own):
                os.chmod(path, stat.S_IMODE(own.st_mode) | wanted)


def write_git_files(own_folder: str) -> None:
    """Tell git what in our folder is worth sharing, and to leave its line ends alone. An edited file stays."""
    for name, text in _GIT_FILES.items():
        with suppress(OSError, Unusable):
            # An older list of ours would keep pins and versions out of the repository.
            if read(path := os.path.join(own_folder, name), MIB) in (None, _GIT_IGNORE):
                with staged(path, [text], sync=False) as made:
                    when_not_in_use(os.replace, made, path)


def when_not_in_use(change: Callable[..., None], *paths: str | os.PathLike[str]) -> None:
    """Replace, rename or delete a file. Windows refuses while anyone has it open, so there this waits two seconds."""
    for pause in _PAUSES_IF_IN_USE:
        with suppress(PermissionError):
            return change(*paths)
        time.sleep(pause)
    return change(*paths)


@contextmanager
def staged(target: str, chunks: Iterable[bytes], *, sync: bool = True, mode: int = 0o666) -> Iterator[str]:
    """A complete file beside `target`, to be linked or renamed into place. It is gone afterwards."""
    path = f"{target}.tmp-{os.getpid()}-{_RUN}{next(_staged):x}"
    try:
        # Without a file object, whose own system calls would each hand the GIL to another thread.
        descriptor = os.open(path, _CREATE, mode)
        try:
            if mode & stat.S_IWGRP:
                follow_group(path)
            for block in _blocks(chunks):
                while block:
                    block = block[os.write(descriptor, block) :]
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        yield path
    finally:
        with suppress(OSError):
            os.unlink(path)


def open_to_append(path: str) -> FileIO:
    """Open a regular file, or make it. Each write goes to its end in one piece, even if others write too."""
    file = FileIO(os.open(path, _APPEND, 0o666), "ab")
    if not is_regular(found := os.fstat(file.fileno())):
        file.close()
        raise OSError(errno.EINVAL, "It is not a regular file")
    if not found.st_size:
        follow_group(path)
    return file


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) >= MIB:
            yield bytes(block)
            block.clear()
    yield bytes(block)


def place(source: str, target: str, *, is_ours: bool = False) -> bool:
    """Give a file the name `target` unless that is taken. `source` may keep its name too.

    A hard link cannot overwrite, even against R, which takes no lock. Where there are
    no hard links, the check and the rename are one step only under the cache's lock.
    """
    try:
        if is_ours or not is_link(os.lstat(source)):
            os.link(source, target)
            return True
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
    if status(target):
        return False
    when_not_in_use(os.rename, source, target)
    return True


def sync_folder(path: str) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


def temporary_folder() -> tuple[str, Callable[[], object]]:
    """Make a private folder. It is deleted by the returned function, or when this process, and not a child, ends."""
    import shutil
    import tempfile
    from multiprocessing.util import Finalize

    folder = os.path.realpath(tempfile.mkdtemp(prefix="cacheapp-"))
    # Unlike atexit, this also runs at the end of a worker process.
    return folder, Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
