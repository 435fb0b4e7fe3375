"""Remembers which entries two caches were found to agree on, so that the next push or pull reads none of them."""

import hashlib
from collections.abc import Iterable

from cacheapp.core.jsontext import Node
from cacheapp.stores.reader import Stamps
from cacheapp.system.memo_file import MemoFile


class Agreements:
    """For each shard: a hash of both sides' stamps, and the keys that did not agree. Losing it only costs time."""

    def __init__(self, source: str, target: str) -> None:
        self._file = MemoFile("agreements", [source, target, "by reply hash"])
        self._shards = dict(self._file.read().mapping)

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
        self._file.write(self._shards)


def _hash(keys: list[str], ours: Stamps, theirs: Stamps) -> str:
    return hashlib.sha256(repr([(key, ours[key], theirs[key]) for key in keys]).encode()).hexdigest()[:32]
