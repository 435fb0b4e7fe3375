"""Remembers which entries two caches were found to agree on, so that the next push or pull reads none of them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.stores.reader import Stamps
from cacheapp.system import files


class Agreements:
    """For each shard: a hash of both sides' stamps, and the keys that did not agree. Losing it only costs time."""

    def __init__(self, folder: Path | None, source: str, target: str) -> None:
        name = hashlib.sha256(json.dumps([source, target, "by reply hash"]).encode()).hexdigest()[:32]
        self._path, self._shards = folder and folder / f"{name}.json", dict[str, object]()
        with suppress(OSError, BadInput):
            self._shards = Node(jsontext.parse(self._path.read_bytes())).mapping if self._path else {}

    def in_doubt(self, shard: str, ours: Stamps, theirs: Stamps) -> list[str]:
        """Of a shard's keys that both sides have, those whose replies must be compared."""
        common, known = sorted(ours.keys() & theirs.keys()), Node(self._shards.get(shard))
        if known["stamps"].text != _hash(common, ours, theirs):
            return common
        return sorted({each.text for each in known["except"]}.intersection(common))

    def note(self, shard: str, ours: Stamps, theirs: Stamps, exceptions: Iterable[str]) -> None:
        stamps = _hash(sorted(ours.keys() & theirs.keys()), ours, theirs)
        self._shards[shard] = {"stamps": stamps, "except": sorted(exceptions)}

    def save(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.parent.mkdir(exist_ok=True)
                with files.staged(str(self._path), [json.dumps(self._shards).encode()], sync=False) as staged:
                    Path(staged).replace(self._path)


def _hash(keys: list[str], ours: Stamps, theirs: Stamps) -> str:
    return hashlib.sha256(repr([(key, ours[key], theirs[key]) for key in keys]).encode()).hexdigest()[:32]
