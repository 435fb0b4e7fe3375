"""Turns the system's errors into ours, with a message that names the cause."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from cacheapp.core.errors import Unavailable

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)


def translate(error: OSError, action: str) -> Unavailable:
    """Our error for one from the system. `action` completes the sentence "Cannot ..."."""
    if error.errno in DISK_FULL:
        return Unavailable(f"Cannot {action}: the disk is full ({error.strerror}).", "disk-full")
    if error.errno in _DENIED:
        where = f" for {error.filename}" if error.filename and ".tmp-" not in str(error.filename) else ""
        return Unavailable(f"Cannot {action}: no permission{where} ({error.strerror}).", "read-only")
    return Unavailable(f"Cannot {action}: {error.strerror or error}.")


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise translate(error, action) from error
