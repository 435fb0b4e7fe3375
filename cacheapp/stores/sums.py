"""`SHA256SUMS`: the list of checksums whose presence makes a cache frozen, and whose hash is its digest."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from cacheapp import files
from cacheapp.core.errors import Unusable
from cacheapp.stores import layout

RELATIVE_PATH = f"{layout.OWN}/SHA256SUMS"

# Enough for the most files that an archive may hold.
_MAX_BYTES = 512 * 1024 * 1024


def path(root: str) -> str:
    return os.path.join(root, layout.OWN, "SHA256SUMS")


def is_frozen(root: str) -> bool:
    return files.status(path(root)) is not None and files.is_folder(os.path.join(root, layout.OWN))


def line(key: str, sha256: str) -> bytes:
    return f"{sha256}  {layout.relative_path(key)}\n".encode()


def digest(lines: Iterable[bytes]) -> str:
    running = hashlib.sha256()
    for text in lines:
        running.update(text)
    return running.hexdigest()


def file_sha256(file_path: str) -> str | None:
    """None for what has no bytes of its own to hash: a link, a pipe, or a file that has gone."""
    try:
        opened = files.open_file(file_path)
    except Unusable:
        if os.path.isfile(file_path) and not os.path.islink(file_path):
            raise PermissionError(13, f"{file_path} cannot be read") from None
        return None
    if opened is None:
        return None
    running = hashlib.sha256()
    with open(opened[0], "rb", buffering=0) as file:
        while chunk := file.read(65536):
            running.update(chunk)
    return running.hexdigest()


def current_lines(root: str) -> Iterator[bytes]:
    for key in layout.all_keys(root):
        if sha256 := file_sha256(layout.entry_path(root, key)):
            yield line(key, sha256)


def open_frozen(root: str) -> BinaryIO | None:
    """The list as it was written, or None if the cache is not frozen. Raises `Unusable`."""
    opened = files.open_file(path(root)) if is_frozen(root) else None
    if opened is None:
        return None
    if opened[1].st_size > _MAX_BYTES:
        os.close(opened[0])
        raise Unusable("SHA256SUMS is larger than the limit of 512 MiB.", "too-large")
    return open(opened[0], "rb")


def frozen_digest(root: str) -> str | None:
    """The digest at the moment of freezing. None if the cache is not frozen or its list cannot be read."""
    try:
        file = open_frozen(root)
    except Unusable:
        return None
    if file is None:
        return None
    with file:
        return digest(iter(lambda: file.read(1 << 20), b""))
