"""A cache at a glance, as the overview, `stats` and REST all report it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db.models import Q, Sum

from cacheapp.core.counts import COUNTERS
from cacheapp.core.errors import Unavailable
from cacheapp.server.background import audits, jobs
from cacheapp.server.background.jobs import JobStatus
from cacheapp.server.caches.handle import CacheFacts
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import history, usage


@dataclass(frozen=True, slots=True)
class Summary:
    cache: RegisteredCache
    entries: int
    bytes: int
    unusable: int | None
    legacy: int | None
    frozen: bool
    missing: str | None
    verdict: str | None
    jobs: dict[str, JobStatus]
    indexing: bool
    checked: datetime | None = None
    """When a frozen cache was last compared with its list."""
    drift: Any = None

    @property
    def state(self) -> list[str]:
        return self.facts.state(self.cache.store)

    @property
    def disk_bytes(self) -> int:
        """As last measured. Until then, the entries' own size is the best that is known."""
        return self.bytes if self.cache.disk_bytes is None else self.cache.disk_bytes

    @property
    def fallback_problem(self) -> str | None:
        with suppress(Unavailable, OSError):
            return self.cache.store.why_fallback_never_answers()
        return None

    @property
    def changeable(self) -> bool:
        return self.cache.store.can.remove and not (self.frozen or self.missing)

    @property
    def facts(self) -> CacheFacts:
        stored = "name", "format", "trusted", "disk_bytes", "trash_bytes", *COUNTERS, "hit_rate", "keep_prompts"
        return CacheFacts(
            **{name: getattr(self.cache, name) for name in stored},
            frozen=self.frozen,
            entries=self.entries,
            bytes=self.bytes,
            missing=self.missing is not None,
            indexing=self.indexing,
            verdict=self.verdict,
        )


def summarise(cache: RegisteredCache) -> Summary:
    """Describe a cache from the index, which is quick at any size."""
    missing = cache.store.why_missing()
    try:
        frozen = not missing and cache.store.frozen
    except Unavailable:
        frozen = False
    totals = cache.groups.aggregate(
        files=Sum("entries", default=0),
        size=Sum("bytes", default=0),
        unusable=Sum("entries", filter=Q(usable=False), default=0),
        old=Sum("entries", filter=Q(legacy=True), default=0),
    )
    audit = audits.last(cache, with_report=False)
    is_current = frozen and audits.covers_freeze(cache, audit)
    # Drift from a list that has since been dropped or written anew is no drift.
    verdict = (audit.verdict or None) if audit and (is_current or not audit.drift) else None
    checked, drift = (audit.began, audit.drift) if audit and is_current and not audit.error else (None, None)
    figures = totals["files"], totals["size"], totals["unusable"], totals["old"]
    shown = jobs.shown(cache)
    is_paused = jobs.INDEX in shown and shown[jobs.INDEX].state == "cancelled"
    indexing = cache.indexing and not (missing or cache.index_error or is_paused)
    return Summary(cache, *figures, frozen, missing, verdict, shown, indexing, checked, drift)


def summarise_now(cache: RegisteredCache) -> Summary:
    """Describe a cache from its files, for when no server may be keeping the index and the counters current."""
    if cache.store.why_missing():
        return summarise(cache)
    try:
        usage.collect(cache)
        cache.refresh_from_db()
        size = cache.store.size()
        history.measure(cache)
    except Unavailable as error:
        return replace(summarise(cache), missing=str(error))
    return replace(summarise(cache), entries=size.entries, bytes=size.bytes, indexing=False)
