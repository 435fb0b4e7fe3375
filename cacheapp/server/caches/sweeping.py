"""Applies a cache's standing limit, or says what that would remove."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

from django.db.models import Sum

from cacheapp.core import wording
from cacheapp.core.errors import BadInput, Unavailable
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.runs import pins, upkeep
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.server import old_pins
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.handle import CacheHandle
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import history
from cacheapp.stores.retention import PrunePlan, PruneRule
from cacheapp.stores.trash import REPLACED, SWEPT, Batch

SWEEPER = Actor("standing limit", ADMIN)
UNDO_SECONDS = 24 * 60 * 60
"""For this long, what someone removed under a size limit stays in the trash, and does not count toward the size."""

# An entry's share of the disk is an average, so a sweep measures and goes on.
_MOST_ROUNDS = 8
# Every rerun leaves a record, and those must not crowd out the replies, which cost money.
_RECORDS_SHARE, _MOST_OTHER_SHARE = 0.1, 0.5
_ONLY_PINNED = "The cache is still over its size, with only pinned entries and its own records left."
_STILL_GOING = "The cache is over its size while a run is going. That run's entries stay until it has ended."
_NO_ROOM = "The cache's own records take more than half of the size limit, so no entry was removed. Raise the size."
_TOO_SMALL = "The cache is over its size with no entry left. Raise the size."


class _Plan(NamedTuple):
    entries: PrunePlan
    records: dict[str, int]
    """By a run's id, the bytes that deleting it frees."""
    has_room: bool


class Sweep:
    def __init__(self, handle: CacheHandle, cache: RegisteredCache, rule: PruneRule) -> None:
        self._handle, self._cache, self._rule = handle, cache, rule
        self._protects_since = time.time() if cache.is_tighter(rule) else cache.limit_tightened

    def preview(self) -> dict[str, Any]:
        plan, over, from_trash = self._plan(), self._excess(), 0
        over -= sum(plan.records.values())
        for batch in self._batches(protected=False):
            if over > 0:
                size = batch.medium.disk_bytes(batch.folder)
                from_trash, over = from_trash + math.ceil(batch.entries * min(1, over / max(size, 1))), over - size
        count, taken = len(plan.entries.keys), self._cache.disk_bytes or 0
        for_good = bool(count) and over > 0
        fate = "be deleted for good" if for_good else "go to the trash"
        told = [
            f"The cache takes {wording.size(taken)}. {'About ' * for_good}{counted(count)} would {fate} now.",
            from_trash and f"About {counted(from_trash)} in the trash would be deleted for good.",
            plan.records and f"The records of the oldest {counted(len(plan.records), 'run')} would be deleted.",
            plan.entries.undated_note,
        ]
        figures = {"removed": count, "for_good": for_good, "from_trash": from_trash, "runs": len(plan.records)}
        message = " ".join(each for each in told if isinstance(each, str))
        return figures | {"undated": plan.entries.undated, "disk_bytes": taken, "message": message}

    def apply(self) -> bool:
        """What stands in the way is kept for the Manage page. Returns whether a run is going."""
        is_going = False
        try:
            is_going = bool(pins.running(self._cache.store) or pins.spared(self._cache.store).live)
            problem = self._sweep()
        except (BadInput, Unavailable) as error:
            problem = str(error)
        problem = _STILL_GOING if is_going and problem in (_ONLY_PINNED, _NO_ROOM, _TOO_SMALL) else problem
        if problem != self._cache.sweep_error:
            registry.update(self._cache, sweep_error=problem)
        return is_going

    def _sweep(self) -> str:
        """Returns what keeps the cache over its size, if anything does. What is left after the last round waits."""
        store, rule, shortfall = self._cache.store, self._rule, 0.0
        if self._excess() > 0:
            # A database keeps the space of removed rows, which must not be taken for that of the rest.
            store.free_space()
            upkeep.drop_unnamed_versions(store)
        elif rule.older_than is None and rule.unused_for is None:
            return ""
        for _ in range(_MOST_ROUNDS):
            plan = self._plan(shortfall)
            self._delete_records(plan.records)
            if plan.entries.keys:
                self._handle.remove(plan.entries.keys, reason=SWEPT, rule=rule.describe())
                store.free_space()
            if (over := self._excess()) <= 0:
                break
            if count := store.free_space(self._batches(protected=False), over):
                self._log("swept the trash", counted(count))
            if (over := self._excess()) <= 0:
                break
            if shortfall and not (count or plan.entries.keys or plan.records):
                return _NO_ROOM if not plan.has_room else _ONLY_PINNED if self._cache.groups.exists() else _TOO_SMALL
            # Not all of the trash's space can be freed, so the entries must make up the rest.
            shortfall = 0 if self._batches(protected=False) else over
        return ""

    def _excess(self) -> float:
        """Measure the cache, and say by how many bytes it is over its size."""
        total, size = history.measure(self._cache).total, self._rule.max_size
        return -1 if size is None else total - self._protected_bytes() - size

    def _protected_bytes(self) -> int:
        if not self._batches(protected=True):
            return 0
        others = sum(batch.medium.disk_bytes(batch.folder) for batch in self._batches(protected=False))
        return (self._cache.trash_bytes or 0) - others

    def _batches(self, *, protected: bool) -> list[Batch]:
        """Oldest first. What was in the trash when the size was set is not protected: the preview said so."""
        since = max(self._protects_since, time.time() - UNDO_SECONDS)
        return [
            batch
            for batch in reversed(self._cache.store.trash.batches())
            if protected == (batch.reason not in (SWEPT, REPLACED) and batch.time.timestamp() > since)
        ]

    def _plan(self, shortfall: float = 0) -> _Plan:
        """The trash goes first, and then old runs, so the entries may have all the room that nothing else takes."""
        cache, rule = self._cache, self._rule
        indexer.sync(cache)
        use, padding, old_records, has_room = history.measure(cache), 0.0, dict[str, int](), True
        if rule.max_size is not None:
            held = cache.groups.aggregate(count=Sum("entries", default=0), size=Sum("bytes", default=0))
            padding = max(0, use.entries - held["size"]) / max(1, held["count"])
            old_records, versions = _runs_to_delete(cache, rule.max_size, use.total - use.trash - rule.max_size)
            others = use.total - use.entries - use.trash - sum(old_records.values())
            room, has_room = rule.max_size - others, others - versions <= _MOST_OTHER_SHARE * rule.max_size
            room = min(room, use.entries - shortfall)
            rule = replace(rule, max_size=room if has_room and use.entries > room else float("inf"))
        return _Plan(self._handle.plan_prune(rule, padding), old_records, has_room)

    def _delete_records(self, run_ids: dict[str, int]) -> None:
        if run_ids and (medium := self._cache.store.medium):
            FileRunLog(medium).delete(run_ids.keys() - {pin.id for pin in self._handle.pinned()})
            upkeep.drop_unnamed_versions(self._cache.store)
            IndexedRunLog(self._cache).drop_deleted()
            self._log("swept records", counted(len(run_ids), "run"))

    def _log(self, action: str, what: str) -> None:
        log.record(SWEEPER, action, self._cache, f"{what} ({self._rule.describe()})")


def _runs_to_delete(cache: RegisteredCache, max_size: float, excess: float) -> tuple[dict[str, int], int]:
    """The runs to delete to free `excess`, with what each frees, and the bytes of the earlier versions that stay.

    The oldest that have earlier versions go first. Other records go only until they are within their share. Pinned
    and live runs stay.
    """
    if excess <= 0 or not (medium := cache.store.medium):
        return {}, 0
    runs, chosen = FileRunLog(medium), dict[str, int]()
    taken, headers, owners = runs.disk_bytes(), runs.stored_headers(), upkeep.version_owners(cache.store)
    spared = {pin.id for pin in old_pins.move_and_list(cache)}
    spared |= {each.id for each in headers if pins.may_go_on(each)}
    oldest_first = [*sorted(taken.keys() - {each.id for each in headers}), *(each.id for each in reversed(headers))]
    versions = medium.disk_bytes(layout.VERSIONS)
    padding = (versions - sum(each.info.size for each in owners)) // max(1, len(owners))
    freeable = {version: ids for version, ids in owners.items() if not ids & spared}
    for run_id in oldest_first:
        if excess > sum(chosen.values()) and (own := [each for each, ids in freeable.items() if run_id in ids]):
            freed = sum(each.info.size + padding for each in own if freeable[each] <= {run_id, *chosen})
            chosen[run_id], versions = taken.get(run_id, 0) + freed, versions - freed
    records = sum(size for run_id, size in taken.items() if run_id not in chosen)
    excess = min(excess - sum(chosen.values()), records - _RECORDS_SHARE * max_size)
    for run_id in oldest_first:
        if excess > 0 and run_id not in spared and run_id not in chosen:
            chosen[run_id] = taken.get(run_id, 0)
            excess -= chosen[run_id]
    return chosen, versions
