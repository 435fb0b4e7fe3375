"""The data directory, and the files in it that only save time."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.system import writing


def directory() -> Path:
    given = os.environ.get("CACHEAPP_HOME")
    if given is not None and not given.strip():
        raise BadInput("CACHEAPP_HOME is blank. Set it to a folder, or unset it.")
    return Path(os.path.realpath(os.path.expanduser(given or platformdirs.user_data_dir("cacheapp", appauthor=False))))


class MemoFile:
    def __init__(self, folder: str, about: object) -> None:
        """`about` is any JSON value that tells this memo from the others in its folder."""
        self._path = directory() / folder / f"{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}.json"

    def read(self) -> Node:
        with suppress(OSError, BadInput):
            return Node(jsontext.parse(self._path.read_bytes()))
        return Node(None)

    def write(self, value: object) -> None:
        with suppress(OSError):
            self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(exist_ok=True)
            with writing.staged(str(self._path), [json.dumps(value).encode()], sync=False) as staged:
                Path(staged).replace(self._path)
