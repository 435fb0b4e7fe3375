"""Compares two registered caches, and remembers the last result while neither changes."""

from functools import lru_cache

from cacheapp import files
from cacheapp.audit import compare as comparing
from cacheapp.server.models import Cache
from cacheapp.server.services import audits, presence
from cacheapp.stores.discovery import Found


def compare(a: Cache, b: Cache) -> comparing.Comparison:
    presence.require(a)
    presence.require(b)
    with files.explained(f"compare {a.name} with {b.name}"):
        return _compare(a.found, b.found, audits.fingerprint_of(a) + audits.fingerprint_of(b))


@lru_cache(maxsize=1)
def _compare(a: Found, b: Found, fingerprints: str) -> comparing.Comparison:
    with a.open() as first, b.open() as second:
        return comparing.compare(first, second)
