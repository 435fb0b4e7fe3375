"""Writes a file that the user named, whole or not at all."""

import os
from collections.abc import Iterable

from cacheapp import files
from cacheapp.core.errors import BadInput
from cacheapp.stores import layout


def check_not_input(path: str | None, inputs: Iterable[str | None]) -> None:
    """Refuse to write over a file that the command reads."""
    if path is None or not os.path.isfile(target := layout.resolve(path)):
        return
    for each in map(layout.resolve, filter(None, inputs)):
        if os.path.isfile(each) and os.path.samefile(each, target):
            raise BadInput(f"{path} is what this command reads, and would be lost. Name another file to write.")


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
