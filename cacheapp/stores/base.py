"""What every store offers, and the rules that all of them share."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from cacheapp import providers
from cacheapp.core import keys, storing, wire
from cacheapp.core.errors import Unusable
from cacheapp.core.reply import Entry

Read = Callable[[str], Entry | None]
"""Gives the entry under a key, None if nothing is there, or raises `Unusable`."""


@dataclass(frozen=True, slots=True)
class Written:
    """`entry` is what the store now holds. `stored` is false if an earlier writer won."""

    entry: Entry
    stored: bool
    replaced: bool = False


@dataclass(frozen=True, slots=True)
class Size:
    entries: int
    bytes: int


class Store(Protocol):
    def lookup(self, key: str, legacy_key: str | None = None, *, expect_json: bool = False) -> Entry | None: ...

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False) -> Written: ...

    def delete(self, key: str) -> bool: ...

    def clear(self) -> int: ...

    def size(self) -> Size: ...


def look_up(places: Sequence[Read], key: str, legacy_key: str | None, *, expect_json: bool) -> Entry | None:
    """harnessr's order: the key in each place, then the legacy key. The first file that exists decides."""
    names = (keys.any_key(key),) if legacy_key is None else (keys.any_key(key), keys.legacy_key(legacy_key))
    for name in names:
        for read in places:
            try:
                entry = read(name)
            except Unusable:
                return None
            if entry is not None:
                return entry if storing.may_answer(entry.reply, expect_json=expect_json) else None
    return None


def admit(entry: Entry, *, expect_json: bool = False) -> Entry:
    """The entry as it will be stored. Raises `NotStorable`, or `BadInput` for a malformed one."""
    # Only what survives the flat JSON form can be held by every kind of store.
    entry = wire.from_json(entry.key, wire.to_json(entry))
    reply = providers.with_raw(entry.reply)
    storing.check_storable(reply, expect_json=expect_json)
    created = round(time.time(), 6) if entry.created is None else entry.created
    return replace(entry, reply=reply, created=created)
