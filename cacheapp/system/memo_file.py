"""A file of JSON in the data directory that only saves time, so that losing it is no error."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.system import home, writing


class MemoFile:
    def __init__(self, folder: str, about: object) -> None:
        """`about` is any JSON value that tells this memo from the others in its folder."""
        self._path = home.directory() / folder / f"{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}.json"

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
