"""`SHA256SUMS`: the list of checksums whose presence makes a cache frozen, and whose hash is its digest."""

import hashlib
from io import BufferedReader

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MIB
from cacheapp.stores import layout, media

NAME = "SHA256SUMS"
PATH = f"{layout.OWN}/{NAME}"
# Enough for the most files that an archive may hold.
_MAX_BYTES = 512 * MIB


def is_frozen(root: str) -> bool:
    return media.at(root).info(PATH) is not None


def open_frozen(root: str) -> BufferedReader | None:
    """The list as it was written, or None if the cache is not frozen. Raises `Unusable`."""
    return media.at(root).open(PATH, _MAX_BYTES)


def frozen_digest(root: str) -> str | None:
    """The digest at the moment of freezing. None if the cache is not frozen or its list cannot be read."""
    try:
        file = open_frozen(root)
    except Unusable:
        return None
    if file is None:
        return None
    with file:
        return hashlib.file_digest(file, "sha256").hexdigest()
