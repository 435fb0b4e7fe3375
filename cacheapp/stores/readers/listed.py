"""A reader for caches that can only be listed whole. It lists once, and keeps that view."""

import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from cacheapp.formats.records import Slot
from cacheapp.stores.readers.base import Reader


class ListedReader(Reader):
    _unpacked: tuple[str, dict[str, Slot]] = ("", {})

    @abstractmethod
    def _list(self) -> Iterator[Slot]: ...

    def shards(self) -> list[str]:
        return sorted(self._packed)

    def keys(self, shard: str) -> list[str]:
        return sorted(self._slots(shard))

    def stamps(self, shard: str) -> dict[str, int | None]:
        return {key: slot.stamp for key, slot in self._slots(shard).items()}

    @cached_property
    def _packed(self) -> dict[str, bytearray]:
        """As text, a million slots take a quarter of the memory that they would as objects."""
        packed: dict[str, bytearray] = defaultdict(bytearray)
        for slot in self._list():
            packed[slot.key[:2]] += f"{slot.key} {slot.stamp} {slot.place}\0".encode()
        return dict(packed)

    def _slots(self, shard: str) -> dict[str, Slot]:
        if self._unpacked[0] != shard:
            slots: dict[str, Slot] = {}
            for line in self._packed.get(shard, b"").decode().split("\0")[:-1]:
                key, stamp, place = line.split(" ", 2)
                if key in slots:
                    # A second entry under one key must not escape the audit, so it gets a key of its own.
                    key = shard + hashlib.sha256(f"{key} {place}".encode()).hexdigest()[2:]
                slots[key] = Slot(key, int(stamp), place)
            self._unpacked = shard, slots
        return self._unpacked[1]
