"""Writes a file that the user named, whole or not at all."""

import os
from collections.abc import Iterable

from cacheapp.core.errors import BadInput
from cacheapp.stores import locations
from cacheapp.system import os_errors, writing


def check_not_input(path: str | None, inputs: Iterable[str | None]) -> None:
    """Refuse to write over a file that the command reads."""
    if path is None or not os.path.isfile(target := locations.resolve(path)):
        return
    for each in map(locations.resolve, filter(None, inputs)):
        if os.path.isfile(each) and os.path.samefile(each, target):
            raise BadInput(f"{path} is what this command reads, and would be lost. Name another file to write.")


def write_file(path: str, chunks: Iterable[bytes]) -> None:
    """Write a file atomically. A failure half-way leaves any earlier file of that name as it was."""
    target = locations.resolve(path)
    with os_errors.translated(f"write {path}"):
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe, such as /dev/stdout, must be written to and not replaced.
            with open(path, "wb") as stream:
                stream.writelines(chunks)
            return
        with writing.staged(target, chunks) as staged:
            os.replace(staged, target)
