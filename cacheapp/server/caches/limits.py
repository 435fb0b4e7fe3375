"""Standing limits: setting one, pinning runs, and the sweep that applies it."""

from dataclasses import replace
from typing import Any, NamedTuple

from django.db.models import Sum

from cacheapp.audit.hidden import printable
from cacheapp.core import wording
from cacheapp.core.errors import BadInput, NotFound, Unavailable
from cacheapp.core.keyset import KeySet
from cacheapp.core.wording import counted
from cacheapp.runs.log import choose
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.caches import registry
from cacheapp.server.caches.changes import Changes
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import records
from cacheapp.server.stats import sizes
from cacheapp.stores.retention import OPTIONS, PruneRule
from cacheapp.stores.trash import Batch

_SWEEPER = Actor("standing limit", ADMIN)
# An entry's share of the disk is an average, so a sweep measures and goes on.
_MOST_ROUNDS = 8


class Preview(NamedTuple):
    """What a sweep would do now."""

    removed: int
    for_good: bool
    """Whether the size leaves no room for them in the trash."""
    from_trash: int
    disk_bytes: int

    def describe(self) -> str:
        fate = "be deleted for good" if self.for_good else "go to the trash"
        trash = f" {counted(self.from_trash)} in the trash would be deleted for good." * bool(self.from_trash)
        about = "About " * self.for_good
        return (
            f"The cache takes {wording.size(self.disk_bytes)}. {about}{counted(self.removed)} would {fate} now.{trash}"
        )


def preview(actor: Actor, cache: RegisteredCache, rule: PruneRule) -> Preview:
    _require_limitable(actor, cache)
    keys = _plan(actor, cache, rule)
    batches, is_enough = _batches_to_delete(cache, rule)
    from_trash = sum(batch.entries for batch in batches)
    return Preview(len(keys), bool(keys) and not is_enough, from_trash, cache.disk_bytes or 0)


def set_limit(actor: Actor, cache: RegisteredCache, rule: PruneRule | None) -> None:
    """Set the limit, or with None lift it. The server's watcher applies it."""
    _require_limitable(actor, cache) if rule else actor.require(ADMIN)
    if rule != cache.limit:
        registry.update(cache, sweep_error="", **{name: getattr(rule, name, None) for name in OPTIONS})
        log.record(actor, "set a limit" if rule else "lifted the limit", cache, rule.describe() if rule else "")


def pin(actor: Actor, cache: RegisteredCache, reference: str) -> None:
    """Pin a run by its id. A name stands for the run that is its latest now."""
    actor.require(ADMIN)
    header = choose(records.headers(cache), reference)
    if cache.pins.get_or_create(run=header.id, defaults={"name": header.name or ""})[1]:
        log.record(actor, "pinned a run", cache, printable(f"{header.name or ''} {header.id}".strip()))


def unpin(actor: Actor, cache: RegisteredCache, reference: str) -> None:
    actor.require(ADMIN)
    if not (reference and (cache.pins.filter(run=reference) | cache.pins.filter(name=reference)).delete()[0]):
        raise NotFound(f"No run with the id or name {reference!r:.80} is pinned.")
    registry.update(cache, sweep_error="")
    log.record(actor, "unpinned a run", cache, printable(reference))


def to_json(cache: RegisteredCache) -> dict[str, Any]:
    pinned = [{"id": pin.run, "name": pin.name or None} for pin in cache.pins.all()]
    return {name: getattr(cache, name) for name in OPTIONS} | {"pinned": pinned, "problem": cache.sweep_error or None}


def sweep(cache: RegisteredCache) -> None:
    """Apply the cache's limit, unless it is frozen or untrusted. What stands in the way is kept for the Manage page."""
    rule, problem = cache.limit, ""
    if rule is None or not cache.trusted or cache.store.frozen:
        return
    try:
        if not _sweep(cache, rule):
            problem = "The cache is still over its size, with only pinned entries and its own records left."
    except (BadInput, Unavailable) as error:
        problem = str(error)
    if problem != cache.sweep_error:
        registry.update(cache, sweep_error=problem)


def _sweep(cache: RegisteredCache, rule: PruneRule) -> bool:
    """Returns whether the cache now fits its size."""
    if rule.older_than is None and rule.unused_for is None and _fits(cache, rule):
        return True
    for _ in range(_MOST_ROUNDS):
        if keys := _plan(_SWEEPER, cache, rule):
            Changes(_SWEEPER, cache).remove(keys, reason="swept", rule=rule.describe())
        if _fits(cache, rule):
            return True
        batches = _batches_to_delete(cache, rule)[0]
        if not (keys or batches):
            return False
        _delete(cache, batches, rule)
        if _fits(cache, rule):
            return True
    return True


def _fits(cache: RegisteredCache, rule: PruneRule) -> bool:
    return sizes.measure(cache).total <= (float("inf") if rule.max_size is None else rule.max_size)


def _plan(actor: Actor, cache: RegisteredCache, rule: PruneRule) -> KeySet:
    """The trash goes first, so the entries may have all the room that nothing else takes."""
    indexer.sync(cache)
    use, padding = sizes.measure(cache), 0.0
    if rule.max_size is not None:
        held = cache.groups.aggregate(count=Sum("entries", default=0), size=Sum("bytes", default=0))
        padding = max(0, use.entries - held["size"]) / max(1, held["count"])
        room = max(0, rule.max_size - (use.total - use.entries - use.trash))
        rule = replace(rule, max_size=room if use.entries > room else float("inf"))
    return Changes(actor, cache).plan_prune(rule, padding).keys


def _batches_to_delete(cache: RegisteredCache, rule: PruneRule) -> tuple[list[Batch], bool]:
    """The oldest batches that the last measure leaves no room for, and whether deleting them is enough."""
    over, chosen = 0 if rule.max_size is None else (cache.disk_bytes or 0) - rule.max_size, []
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
