"""Standing limits: setting one, pinning runs, and the sweep that applies it."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from django.db.models import Q, Sum

from cacheapp.audit.hidden import printable
from cacheapp.core import wording
from cacheapp.core.errors import BadInput, NotFound, Unavailable
from cacheapp.core.keyset import KeySet
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.runs import pins, upkeep
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.server import run_records
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.changes import Changes
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import sizes
from cacheapp.stores.retention import OPTIONS, PruneRule
from cacheapp.stores.trash import Batch

_SWEEPER = Actor("standing limit", ADMIN)
# An entry's share of the disk is an average, so a sweep measures and goes on.
_MOST_ROUNDS = 8
# Every rerun leaves a record, and those must not crowd out the replies, which cost money.
_RECORDS_SHARE, _MOST_OTHER_SHARE = 0.1, 0.5
_IDLE_SECONDS = 24 * 60 * 60
_ONLY_PINNED = "The cache is still over its size, with only pinned entries and its own records left."
_STILL_GOING = "The cache is over its size while a run is going. That run's entries stay until it has ended."
_NO_ROOM = "The cache's own records take over half of its size, so no entry is removed for that. Raise the size."


class Preview(NamedTuple):
    """What a sweep would do now."""

    removed: int
    for_good: bool
    """Whether the size leaves no room for them in the trash."""
    from_trash: int
    disk_bytes: int
    runs: int
    """The records of runs that would be deleted."""

    def describe(self) -> str:
        fate = "be deleted for good" if self.for_good else "go to the trash"
        trash = f" {counted(self.from_trash)} in the trash would be deleted for good." * bool(self.from_trash)
        runs = f" The records of the oldest {counted(self.runs, 'run')} would be deleted." * bool(self.runs)
        entries = f"{'About ' * self.for_good}{counted(self.removed)} would {fate} now."
        return f"The cache takes {wording.size(self.disk_bytes)}. {entries}{trash}{runs}"


class _Plan(NamedTuple):
    keys: KeySet
    records: dict[str, int]
    """By a run's id, the bytes that deleting it frees."""
    has_room: bool


def preview(actor: Actor, cache: RegisteredCache, rule: PruneRule) -> Preview:
    _require_limitable(actor, cache)
    plan = _plan(actor, cache, rule)
    batches, is_enough = _batches_to_delete(cache, rule, sum(plan.records.values()))
    from_trash, for_good = sum(batch.entries for batch in batches), bool(plan.keys) and not is_enough
    return Preview(len(plan.keys), for_good, from_trash, cache.disk_bytes or 0, len(plan.records))


def set_limit(actor: Actor, cache: RegisteredCache, rule: PruneRule | None) -> None:
    """Set the limit, or with None lift it. The server's watcher applies it."""
    _require_limitable(actor, cache) if rule else actor.require(ADMIN)
    if rule != cache.limit:
        registry.update(cache, sweep_error="", **{name: getattr(rule, name, None) for name in OPTIONS})
        log.record(actor, "set a limit" if rule else "lifted the limit", cache, rule.describe() if rule else "")


def pin(actor: Actor, cache: RegisteredCache, reference: str) -> None:
    """Pin a run by its id. A name stands for the run that is its latest now."""
    actor.require(ADMIN)
    record = run_records.read(cache, reference, requests=True, complete=True)
    if upkeep.pin_run(cache.store, record, requests=cache.keep_prompts):
        log.record(actor, "pinned a run", cache, printable(f"{record.header.name or ''} {record.header.id}".strip()))


def unpin(actor: Actor, cache: RegisteredCache, reference: str) -> None:
    actor.require(ADMIN)
    was_here = reference and cache.pins.filter(Q(run=reference) | Q(name=reference)).delete()[0]
    with suppress(*[NotFound] * bool(was_here)):
        pins.remove(cache.store, reference)
    registry.update(cache, sweep_error="")
    log.record(actor, "unpinned a run", cache, printable(reference))


def to_json(cache: RegisteredCache) -> dict[str, Any]:
    pinned = [pin._asdict() for pin in run_records.pinned(cache)]
    return {name: getattr(cache, name) for name in OPTIONS} | {"pinned": pinned, "problem": cache.sweep_error or None}


def sweep(cache: RegisteredCache) -> bool:
    """Apply the cache's limit, unless it is frozen or untrusted. What stands in the way is kept for the Manage page.

    Returns whether a run is going, after whose end there may be more to remove.
    """
    rule = cache.limit
    if rule is None or not cache.trusted or cache.store.frozen:
        return False
    is_going = False
    try:
        is_going = bool(pins.running(cache.store))
        problem = _sweep(cache, rule)
    except (BadInput, Unavailable) as error:
        problem = str(error)
    problem = _STILL_GOING if is_going and problem in (_ONLY_PINNED, _NO_ROOM) else problem
    if problem != cache.sweep_error:
        registry.update(cache, sweep_error=problem)
    return is_going


def _sweep(cache: RegisteredCache, rule: PruneRule) -> str:
    """Returns what keeps the cache over its size, if anything does. What a last round leaves is for the next sweep."""
    if not _fits(cache, rule):
        # A database keeps the space of removed rows, which must not be taken for that of the rest.
        cache.store.delete_batches([])
        upkeep.drop_unnamed_versions(cache.store)
    elif rule.older_than is None and rule.unused_for is None:
        return ""
    for _ in range(_MOST_ROUNDS):
        keys, old_records, has_room = _plan(_SWEEPER, cache, rule)
        if old_records and cache.store.medium:
            FileRunLog(cache.store.medium).delete(old_records.keys() - {pin.id for pin in run_records.pinned(cache)})
            upkeep.drop_unnamed_versions(cache.store)
            run_records.IndexedRunLog(cache).drop_deleted()
            log.record(_SWEEPER, "swept records", cache, f"{counted(len(old_records), 'run')} ({rule.describe()})")
        if keys:
            Changes(_SWEEPER, cache).remove(keys, reason="swept", rule=rule.describe())
        if _fits(cache, rule):
            break
        if batches := _batches_to_delete(cache, rule)[0]:
            _delete(cache, batches, rule)
        elif not (keys or old_records):
            return _ONLY_PINNED if has_room else _NO_ROOM
        if _fits(cache, rule):
            break
    return ""


def _fits(cache: RegisteredCache, rule: PruneRule) -> bool:
    return sizes.measure(cache).total <= (float("inf") if rule.max_size is None else rule.max_size)


def _plan(actor: Actor, cache: RegisteredCache, rule: PruneRule) -> _Plan:
    """The trash goes first, and then old runs, so the entries may have all the room that nothing else takes."""
    indexer.sync(cache)
    use, padding, old_records, has_room = sizes.measure(cache), 0.0, dict[str, int](), True
    if rule.max_size is not None:
        held = cache.groups.aggregate(count=Sum("entries", default=0), size=Sum("bytes", default=0))
        padding = max(0, use.entries - held["size"]) / max(1, held["count"])
        old_records, versions = _runs_to_delete(cache, rule.max_size, use.total - use.trash - rule.max_size)
        others = use.total - use.entries - use.trash - sum(old_records.values())
        room, has_room = rule.max_size - others, others - versions <= _MOST_OTHER_SHARE * rule.max_size
        rule = replace(rule, max_size=room if has_room and use.entries > room else float("inf"))
    return _Plan(Changes(actor, cache).plan_prune(rule, padding).keys, old_records, has_room)


def _runs_to_delete(cache: RegisteredCache, max_size: float, excess: float) -> tuple[dict[str, int], int]:
    """The runs to delete to free `excess`, with what each frees, and the bytes of the earlier versions that stay.

    The oldest that have earlier versions go first. Other records go only until they are within their share. Pinned
    and live runs stay.
    """
    if excess <= 0 or not (medium := cache.store.medium):
        return {}, 0
    runs, now, chosen = FileRunLog(medium), time.time(), dict[str, int]()
    taken, headers, owners = runs.disk_bytes(), runs.stored_headers(), upkeep.version_owners(cache.store)
    spared = {pin.id for pin in run_records.pinned(cache)}
    spared |= {each.id for each in headers if each.ended is None and now - each.updated < _IDLE_SECONDS}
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


def _batches_to_delete(cache: RegisteredCache, rule: PruneRule, freed: int = 0) -> tuple[list[Batch], bool]:
    """The oldest batches that the last measure leaves no room for, and whether deleting them is enough."""
    over, chosen = 0 if rule.max_size is None else (cache.disk_bytes or 0) - freed - rule.max_size, []
    for batch in reversed(cache.store.trash.batches()):
        if over > 0:
            chosen.append(batch)
            over -= batch.medium.disk_bytes(batch.folder)
    return chosen, over <= 0


def _delete(cache: RegisteredCache, batches: list[Batch], rule: PruneRule) -> None:
    count = sum(batch.entries for batch in batches)
    cache.store.delete_batches(batches)
    log.record(_SWEEPER, "swept the trash", cache, f"{counted(count)} ({rule.describe()})")


def _require_limitable(actor: Actor, cache: RegisteredCache) -> None:
    actor.require(ADMIN)
    cache.store.require_changeable("remove")
    registry.require_trusted(cache)
