"""Reads files and folders that may be a stranger's. No link is followed, and nothing waits for a pipe."""

import errno
import hashlib
import os
import stat
from contextlib import suppress
from io import BufferedReader

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.system.event_loop import refuse_to_wait

BINARY = getattr(os, "O_BINARY", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
# Without O_NONBLOCK, opening a named pipe waits for ever.
READ_FLAGS = os.O_RDONLY | BINARY | _NO_FOLLOW | getattr(os, "O_NONBLOCK", 0)
_QUICK_BYTES = 64 * 1024
_HAS_CHANGE_TIME = os.name != "nt"
_JUNCTION = 0xA0000003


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
    """Changes whenever the file does. The change time is there because no program can set it.

    On Windows `fstat` and `lstat` mean different things by that time, so it is left out.
    """
    return hash((found.st_size, found.st_mtime_ns, found.st_ctime_ns if _HAS_CHANGE_TIME else 0))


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
        descriptor = os.open(path, READ_FLAGS)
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


def _not_a_file() -> Unusable:
    return Unusable("It is not a regular file.", "uninspectable")
