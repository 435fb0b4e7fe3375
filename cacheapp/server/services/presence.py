"""Whether a registered directory is there. One that is not keeps its index and its history."""

import copy
import os
from contextlib import suppress

from cacheapp import files
from cacheapp.core.errors import Unavailable
from cacheapp.server.models import Cache
from cacheapp.stores import layout


def folder_id(root: str) -> str:
    if layout.in_bucket(root):
        return ""
    found = os.stat(root)
    return f"{found.st_dev}:{found.st_ino}"


def why_missing(cache: Cache) -> str | None:
    """A bucket cannot be unmounted. One that fails says so when it is used."""
    if layout.in_bucket(cache.path):
        return None
    try:
        if not cache.folder_id or folder_id(cache.path) == cache.folder_id:
            if not (cache.read_only and os.path.isfile(cache.path)):
                os.scandir(cache.path).close()
        elif _is_bare(cache):
            # An unmounted disk leaves its mount point behind: the same path, but another, empty folder.
            return (
                "The folder that held the entries has gone, and an empty one is in its place. Is a disk unmounted? "
                "To start again with the empty folder, add it again."
            )
    except (FileNotFoundError, NotADirectoryError):
        what = "cache" if cache.read_only else "folder"
        return f"The {what} is missing. It may have been moved, or its disk may be unmounted."
    except OSError as error:
        return f"The folder cannot be read: {error.strerror}."
    return None


def require(cache: Cache) -> None:
    """Before a change, so that nothing is written under a mount point in the absent disk's place."""
    if reason := why_missing(cache):
        raise Unavailable(f"The cache {cache.name} is not there. {reason}", "missing")


def pinned(cache: Cache) -> Cache:
    """A copy for which only the folder that is there now counts as present. `cache` may be out of date."""
    pin, here = copy.copy(cache), folder_id(cache.path)
    pin.folder_id = Cache.objects.filter(pk=cache.pk).values_list("folder_id", flat=True).first() or ""
    require(pin)
    pin.folder_id = here
    return pin


def _is_bare(cache: Cache) -> bool:
    if cache.read_only:
        return os.path.isdir(cache.path) and not os.listdir(cache.path)
    return not layout.shards(cache.path) and not files.is_folder(os.path.join(cache.path, layout.OWN))


def require_quickly(cache: Cache) -> None:
    """For a look-up or a write, which would meet an unreadable folder by itself."""
    with suppress(OSError):
        if cache.folder_id and folder_id(cache.path) == cache.folder_id:
            return
    require(cache)
