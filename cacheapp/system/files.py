"""File operations that follow no link, survive a crash and fail with a clear message."""

import errno
import hashlib
import itertools
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, FileIO

from cacheapp.core.errors import Unavailable, Unusable
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.system.event_loop import refuse_to_wait

OWN_FOLDER = ".cacheapp"
"""The folder for cacheapp's own files inside a cache."""

_BINARY = getattr(os, "O_BINARY", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
# Without O_NONBLOCK, opening a named pipe waits for ever.
_READ = os.O_RDONLY | _BINARY | _NO_FOLLOW | getattr(os, "O_NONBLOCK", 0)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
_APPEND = _READ | os.O_WRONLY | os.O_CREAT | os.O_APPEND
_RUN, _staged = os.urandom(4).hex(), itertools.count()
_GIT_IGNORE = b"/*\n!/.gitattributes\n!/.gitignore\n!/SHA256SUMS\n!/runs/\n*.tmp-*\n"
_GIT_FILES = {".gitignore": _GIT_IGNORE + b"!/pins/\n!/tombstones/\n!/versions/\n", ".gitattributes": b"* -text\n"}
_QUICK_BYTES = 64 * 1024
_JUNCTION = 0xA0000003
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)


def status(path: str) -> os.stat_result | None:
    """What is at `path` itself, or None if nothing is."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_link(found: os.stat_result) -> bool:
    return stat.S_ISLNK(found.st_mode) or getattr(found, "st_reparse_tag", 0) == _JUNCTION


def is_regular(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode)


def is_folder(path: str) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode) and not is_link(found)


def stamp(found: os.stat_result) -> int:
    """Changes whenever the file does. The change time is there because no program can set it."""
    return hash((found.st_size, found.st_mtime_ns, found.st_ctime_ns))


def stamp_of(path: str) -> int | None:
    found = status(path)
    return found and stamp(found)


def children(folder: str) -> list[os.DirEntry[str]]:
    """What a real folder holds. A link to a folder holds nothing."""
    if not is_folder(folder):
        return []
    try:
        with os.scandir(folder) as listing:
            return list(listing)
    except FileNotFoundError:
        return []


def open_file(path: str) -> tuple[int, os.stat_result] | None:
    """A descriptor for a regular file, None if nothing is there, or `Unusable`."""
    try:
        if not _NO_FOLLOW and is_link(os.lstat(path)):
            raise OSError(errno.ELOOP, "link")
        descriptor = os.open(path, _READ)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        raise Unusable("There is no permission to read the file.", "uninspectable") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EMLINK):
            raise Unusable("It is a link, which cacheapp never follows.", "symlink") from None
        if error.errno in (errno.ENXIO, errno.EOPNOTSUPP):
            raise _not_a_file() from None
        raise
    found = os.fstat(descriptor)
    if not stat.S_ISREG(found.st_mode):
        os.close(descriptor)
        raise _not_a_file()
    return descriptor, found


def read(path: str, limit: int = MAX_BYTES) -> bytes | None:
    """A regular file's bytes, None if nothing is there, or `Unusable`."""
    found = read_with_status(path, limit)
    return found and found[0]


def read_with_status(path: str, limit: int = MAX_BYTES) -> tuple[bytes, os.stat_result] | None:
    """The status is from before the read, so a file that changes meanwhile has another stamp afterwards."""
    opened = open_file(path)
    if opened is None:
        return None
    descriptor, found = opened
    try:
        check_size(found.st_size, limit)
        if found.st_size > _QUICK_BYTES:
            refuse_to_wait()
        data = os.read(descriptor, found.st_size)
        while len(data) < found.st_size and (more := os.read(descriptor, found.st_size - len(data))):
            data += more
        return data, found
    finally:
        os.close(descriptor)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Unusable(f"The file is larger than the limit of {limit / MIB:g} MiB.", "too-large")


def opened(path: str) -> BufferedReader:
    """A regular file, to be read piece by piece. Raises `FileNotFoundError` or `Unusable`."""
    found = open_file(path)
    if found is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return open(found[0], "rb")


def head(path: str, size: int) -> bytes:
    """How a file starts, or nothing if it cannot be read."""
    with suppress(OSError, Unusable), opened(path) as file:
        return file.read(size)
    return b""


def sha256(path: str) -> str | None:
    """A file's SHA-256. None for a link, a pipe, or a file that has gone. One that may not be read is an error."""
    try:
        with opened(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None
    except Unusable:
        if os.path.isfile(path) and not os.path.islink(path):
            raise PermissionError(errno.EACCES, f"{path} cannot be read") from None
        return None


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
                    os.replace(made, path)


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
        if error.errno in _FULL:
            raise
    if status(target):
        return False
    os.rename(source, target)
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


def translate_os_error(error: OSError, action: str) -> Unavailable:
    """Our error for one from the system. `action` completes the sentence "Cannot ..."."""
    if error.errno in _FULL:
        return Unavailable(f"Cannot {action}: the disk is full ({error.strerror}).", "disk-full")
    if error.errno in _DENIED:
        where = f" for {error.filename}" if error.filename and ".tmp-" not in str(error.filename) else ""
        return Unavailable(f"Cannot {action}: no permission{where} ({error.strerror}).", "read-only")
    return Unavailable(f"Cannot {action}: {error.strerror or error}.")


@contextmanager
def translate_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise translate_os_error(error, action) from error


def _not_a_file() -> Unusable:
    return Unusable("It is not a regular file.", "uninspectable")


def temporary_folder() -> tuple[str, Callable[[], object]]:
    """Make a private folder. It is deleted by the returned function, or when this process, and not a child, ends."""
    import shutil
    import tempfile
    from multiprocessing.util import Finalize

    folder = os.path.realpath(tempfile.mkdtemp(prefix="cacheapp-"))
    # Unlike atexit, this also runs at the end of a worker process.
    return folder, Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
