"""Chooses entries to remove by age, last use or total size."""

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from django.db.models.functions import Coalesce, Greatest

from cacheapp import files
from cacheapp.core.errors import BadInput
from cacheapp.server.models import Cache, IndexedEntry
from cacheapp.server.services import changes
from cacheapp.server.services.access import ADMIN, Actor
from cacheapp.server.services.index import rows, syncing
from cacheapp.server.services.ledger import ledger

OPTIONS = ("older_than", "unused_for", "max_size")

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "": 86400, "w": 7 * 86400, "y": 365 * 86400}
_SECONDS |= {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "year": 365 * 86400}
_SECONDS |= {"mo": 30 * 86400, "month": 30 * 86400}
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([a-z]*)").fullmatch


class _Candidate(NamedTuple):
    key: str
    created: float
    used: float
    size: int


@dataclass(frozen=True, slots=True)
class Rule:
    """An entry goes if any of these says so. Times are in seconds, and the size in bytes."""

    older_than: float | None
    unused_for: float | None
    max_size: float | None

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Rule":
        older, unused = (
            _quantity(given.get(name), _SECONDS, "a time such as 12h, 30d, 8w or 6mo") for name in OPTIONS[:2]
        )
        rule = cls(older, unused, _quantity(given.get("max_size"), _BYTES, "a size such as 500MB or 2GiB"))
        if rule == cls(None, None, None):
            raise BadInput("Say what to prune by: an age, a time without use, or a total size.")
        return rule

    @property
    def caveat(self) -> str | None:
        if self.unused_for is None and self.max_size is None:
            return None
        return (
            "An entry's last use is its last hit through the server, or else the day it was made. "
            "Programs that read the directory themselves do not say which entries they used."
        )


@dataclass(frozen=True, slots=True)
class Pruned:
    keys: list[str]
    bytes: int
    removal: changes.Removal | None
    """None for a dry run."""


def prune(actor: Actor, cache: Cache, rule: Rule, *, dry_run: bool = False, purge: bool = False) -> Pruned:
    actor.require(ADMIN)
    cache.require_writable()
    if not dry_run:
        cache.store.refuse_if_frozen()
    now, kept, full = time.time(), 0, False
    keys, size = [], 0
    for entry in _most_recently_used_first(cache):
        too_old = rule.older_than is not None and entry.created < now - rule.older_than
        unused = rule.unused_for is not None and entry.used < now - rule.unused_for
        if not (too_old or unused):
            kept += entry.size
            full = rule.max_size is not None and kept > rule.max_size
        if too_old or unused or full:
            keys.append(entry.key)
            size += entry.size
    return Pruned(keys, size, None if dry_run else changes.remove(actor, cache, keys, purge=purge, reason="pruned"))


def _most_recently_used_first(cache: Cache) -> Iterator[_Candidate]:
    """An entry that has had no hit was last used when it was made."""
    if not cache.registered:
        with files.explained(f"read {cache.path}"):
            found = map(rows.read_row, cache.reader().records())
            candidates = [_Candidate(row.key, row.created, row.created, row.size) for row in found]
        return iter(sorted(candidates, key=lambda each: each.used, reverse=True))
    ledger.flush()
    syncing.sync(cache)
    used = Greatest(Coalesce("last_used", "created"), "created")
    indexed = IndexedEntry.objects.filter(cache=cache).annotate(used=used).order_by("-used")
    return map(_Candidate._make, indexed.values_list("key", "created", "used", "size").iterator())


def _quantity(given: object, units: Mapping[str, int], example: str) -> float | None:
    if given is None or given == "":
        return None
    match = _QUANTITY(str(given).strip().lower())
    unit = (units.get(match[2]) or units.get(match[2].removesuffix("s"))) if match else None
    if not match or not unit:
        raise BadInput(f"{given!r:.40} is not {example}.")
    return float(match[1]) * unit
