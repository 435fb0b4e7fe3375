"""Writes a file that the user named, whole or not at all."""

import os
from collections.abc import Iterable

from cacheapp import files
from cacheapp.stores import layout


def write_file(path: str, chunks: Iterable[bytes]) -> None:
    """A failure half-way leaves any earlier file of that name as it was."""
    target = layout.resolve(path)
    with files.explained(f"write {path}"):
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe, such as /dev/stdout, must be written to and not replaced.
            with open(path, "wb") as stream:
                stream.writelines(chunks)
            return
        with files.staged(target, chunks) as staged:
            os.replace(staged, target)
