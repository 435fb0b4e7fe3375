"""A cache at a glance, as the overview, `stats` and REST all report it."""

from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Q, Sum

from cacheapp import files
from cacheapp.core.counts import COUNTERS
from cacheapp.core.errors import Unavailable
from cacheapp.server.models import Audit, Cache
from cacheapp.server.services import presence, usage
from cacheapp.stores.base import Size


@dataclass(frozen=True, slots=True)
class Summary:
    cache: Cache
    entries: int
    bytes: int
    unusable: int | None
    legacy: int | None
    frozen: bool
    missing: str | None
    verdict: str | None
    indexing: bool = False

    @property
    def state(self) -> list[str]:
        flags = {
            "missing": self.missing,
            "untrusted": not self.cache.trusted,
            "frozen": self.frozen,
            "read-only": self.cache.read_only,
            "indexing": self.indexing,
        }
        return [name for name, holds in flags.items() if holds] or ["open"]

    @property
    def changeable(self) -> bool:
        return not (self.frozen or self.missing or self.cache.read_only)

    def to_json(self) -> dict[str, Any]:
        cache = self.cache
        return {
            "name": cache.name,
            "format": cache.format,
            "frozen": self.frozen,
            "trusted": cache.trusted,
            "entries": self.entries,
            "bytes": self.bytes,
            **{name: getattr(cache, name) for name in COUNTERS},
            "hit_rate": cache.hit_rate,
            "missing": self.missing is not None,
            "indexing": self.indexing,
            "keep_prompts": cache.keep_prompts,
            "verdict": self.verdict,
        }


def summarise(cache: Cache) -> Summary:
    """From the index, so it is quick at any size. A cache that is not registered is counted on disk."""
    missing = presence.why_missing(cache)
    try:
        frozen = not (missing or cache.read_only) and cache.store.frozen
    except Unavailable:
        frozen = False
    if not cache.registered:
        with files.explained(f"read {cache.path}"):
            size, counts = _size(cache), usage.totals_in(cache)
        for name in COUNTERS:
            setattr(cache, name, getattr(counts, name))
        return Summary(cache, size.entries, size.bytes, None, None, frozen, missing, None)
    totals = cache.groups.aggregate(
        files=Sum("entries", default=0),
        size=Sum("bytes", default=0),
        unusable=Sum("entries", filter=Q(usable=False), default=0),
        old=Sum("entries", filter=Q(legacy=True), default=0),
    )
    verdict = Audit.objects.filter(cache=cache).values_list("verdict", flat=True).first() or None
    figures = totals["files"], totals["size"], totals["unusable"], totals["old"]
    return Summary(cache, *figures, frozen, missing, verdict, cache.indexing and not missing and not cache.index_error)


def summarise_now(cache: Cache) -> Summary:
    """For the command line, where no server may be keeping the index and the counters current."""
    if not cache.registered or presence.why_missing(cache):
        return summarise(cache)
    try:
        usage.collect(cache)
        cache.refresh_from_db()
        size = _size(cache)
    except Unavailable as error:
        return replace(summarise(cache), missing=str(error))
    return replace(summarise(cache), entries=size.entries, bytes=size.bytes, indexing=False)


def _size(cache: Cache) -> Size:
    with files.explained(f"read {cache.path}"), cache.reader() as reader:
        return reader.size()
