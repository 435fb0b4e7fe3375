"""Chooses entries to remove by age, last use or total size."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from cacheapp.core import wording
from cacheapp.core.errors import BadInput
from cacheapp.core.keyset import KeySet
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores.base import Store
from cacheapp.system import os_errors

FREED_LATER = "Their space is freed only when the trash is emptied."
OPTIONS = ("older_than", "unused_for", "max_size")

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "": 86400, "w": 7 * 86400, "y": 365 * 86400}
_SECONDS |= {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "year": 365 * 86400}
_SECONDS |= {"mo": 30 * 86400, "month": 30 * 86400}
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_TYPED_SECONDS = {unit: _SECONDS[unit] for unit in ("d", "h", "min", "s")}
_TYPED_BYTES = {unit: _BYTES[unit.lower()] for unit in ("GB", "GiB", "MB", "MiB", "kB", "B")}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([a-z]*)").fullmatch


class PruneCandidate(NamedTuple):
    """A time that is not known is 0."""

    key: str
    created: float
    used: float
    size: int


@dataclass(frozen=True, slots=True)
class PruneRule:
    """An entry goes if any of these says so. Times are in seconds, and the size in bytes."""

    older_than: float | None
    unused_for: float | None
    max_size: float | None
    keep: frozenset[str] | None = None
    """Keys that stay whatever the limits say. With no limit, all others go."""

    @classmethod
    def parse(cls, given: Mapping[str, object], keep: frozenset[str] | None = None) -> "PruneRule":
        older, unused = (
            _quantity(given.get(name), _SECONDS, "a time such as 12h, 30d, 8w or 6mo") for name in OPTIONS[:2]
        )
        rule = cls(older, unused, _quantity(given.get("max_size"), _BYTES, "a size such as 500MB or 2GiB"), keep)
        if rule == cls(None, None, None):
            raise BadInput("Say what to go by: an age, a time without use, a total size, or the runs to keep.")
        return rule

    @classmethod
    def of(cls, limit: Mapping[str, Any]) -> "PruneRule":
        """From a standing limit as REST gives it."""
        return cls(*(limit[name] for name in OPTIONS))

    def choose(
        self,
        listed: Callable[[], Iterable[PruneCandidate]],
        is_spared: Callable[[PruneCandidate], bool] = lambda entry: False,
    ) -> "PrunePlan":
        """Pick the entries to remove. `listed` gives those of unknown age, and then the most recently used first."""

        def stays(entry: PruneCandidate) -> bool:
            return entry.key in (self.keep or ()) or is_spared(entry)

        now, full, keys, size, undated = time.time(), False, KeySet(), 0, 0
        has_no_limit = (self.older_than, self.unused_for, self.max_size) == (None, None, None)
        kept = sum(entry.size for entry in listed() if stays(entry)) if self.max_size is not None else 0
        for entry in (entry for entry in listed() if not stays(entry)):
            too_old = has_no_limit or (self.older_than is not None and 0 < entry.created < now - self.older_than)
            unused = self.unused_for is not None and 0 < entry.used < now - self.unused_for
            if not (too_old or unused):
                kept += entry.size
                full = self.max_size is not None and kept > self.max_size
            if too_old or unused or full:
                keys.update([entry.key])
                size += entry.size
            elif (self.older_than is not None and not entry.created) or (
                self.unused_for is not None and not entry.used
            ):
                undated += 1
        return PrunePlan(keys, size, undated)

    def describe(self) -> str:
        limits = [f"older than {_span(self.older_than)}"] if self.older_than is not None else []
        limits += [f"unused for {_span(self.unused_for)}"] if self.unused_for is not None else []
        limits += [f"at most {wording.size(self.max_size)}"] if self.max_size is not None else []
        return ", ".join(limits + ["not used by the runs to keep"] * (self.keep is not None))

    def as_typed(self) -> dict[str, str]:
        """The limits as text that `parse` reads back."""
        units = {"older_than": _TYPED_SECONDS, "unused_for": _TYPED_SECONDS, "max_size": _TYPED_BYTES}
        return {name: _typed(value, units[name]) for name in OPTIONS if (value := getattr(self, name)) is not None}

    @property
    def caveat(self) -> str | None:
        if self.unused_for is None and self.max_size is None:
            return None
        return (
            "An entry's last use is its last hit through the server or in a recorded run, or else when it was made. "
            "Other programs that read the directory do not say which entries they used."
        )


class PrunePlan(NamedTuple):
    keys: KeySet
    bytes: int
    undated: int
    """The entries that stay because their age is not known."""

    @property
    def undated_note(self) -> str | None:
        has = "has no date, so it stays" if self.undated == 1 else "have no date, so they stay"
        return f"{wording.counted(self.undated)} {has}." if self.undated else None


def require_unit(size: str | None) -> None:
    """Refuse a size that a person typed as a bare number, which would be read as bytes."""
    if (size := (size or "").strip())[-1:].isdigit():
        raise BadInput(f"Give the size a unit, such as {size:.20}MB or {size:.20}GB.")


def candidates_in(store: Store, uses: Iterable[tuple[str, float]] = ()) -> Callable[[], Iterator[PruneCandidate]]:
    """Read every entry's date and size from the files. `uses` are keys, each with a time at which it was used.

    They are sorted in a temporary database, which moves to the disk as it grows.
    """
    import sqlite3

    table = sqlite3.connect("")
    table.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, created, used, size) WITHOUT ROWID")
    with os_errors.translated(f"read {store.location}"), store.reader() as reader:
        table.executemany(
            "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)", map(_candidate, repeat(store), reader.read_all())
        )
    table.executemany("UPDATE entries SET used = max(used, ?) WHERE key = ?", ((when, key) for key, when in uses))
    return lambda: map(PruneCandidate._make, table.execute("SELECT * FROM entries ORDER BY used > 0, used DESC"))


def _candidate(store: Store, stored: EntryBytes) -> PruneCandidate:
    entry = store.format.entry_or_none(stored)
    created = entry.created if entry and entry.created is not None else stored.time or 0
    return PruneCandidate(stored.key, created, created, stored.size)


def _span(seconds: float) -> str:
    unit = next((name for name in ("day", "hour", "minute") if seconds >= _SECONDS[name]), "second")
    number = seconds / _SECONDS.get(unit, 1)
    return f"{number:g} {unit}{'s' * (number != 1)}"


def _quantity(given: object, units: Mapping[str, int], example: str) -> float | None:
    if given is None or given == "":
        return None
    match = _QUANTITY(str(given).strip().lower())
    unit = units.get(re.sub("(?<=..)s$", "", match[2])) if match else None
    if not match or not unit:
        raise BadInput(f"{given!r:.40} is not {example}.")
    return float(match[1]) * unit


def _typed(value: float, units: Mapping[str, int]) -> str:
    unit = next(unit for unit, size in units.items() if round(value) % size == 0)
    return f"{round(value) // units[unit]}{unit}"
