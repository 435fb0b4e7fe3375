"""Changes to a cache: removing and restoring entries, freezing and trusting."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cacheapp import files
from cacheapp.audit import merge
from cacheapp.audit.hidden import printable
from cacheapp.audit.recording import text_match
from cacheapp.core import keys as key_shapes
from cacheapp.core.errors import AccessDenied, BadInput
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.wording import counted
from cacheapp.server.models import Audit, Cache, ShelvedUse
from cacheapp.server.services import caches, database, history, jobs, log, presence, steps, usage
from cacheapp.server.services.access import ADMIN, WRITE, Actor
from cacheapp.server.services.browse import Selection
from cacheapp.server.services.filters import Filter
from cacheapp.server.services.index import search, syncing
from cacheapp.server.services.ledger import ledger
from cacheapp.stores.base import look_up
from cacheapp.stores.directory import DirectoryStore, Removed
from cacheapp.stores.readers import open_reader
from cacheapp.stores.trash import Restored


@dataclass(frozen=True, slots=True)
class Removal:
    count: int
    keys: list[str]
    """Empty after a clear."""
    batch: str | None
    notes: list[str]
    """What is left behind, and what may now answer in place of the removed entries."""

    def describe(self) -> str:
        if not self.count:
            return "No entry was removed."
        return f"Moved {counted(self.count)} to the trash." if self.batch else f"Purged {counted(self.count)}."

    def to_json(self) -> dict[str, object]:
        return {"removed": self.count, "batch": self.batch, "notes": self.notes}


def remove(actor: Actor, cache: Cache, keys: Sequence[str], *, purge: bool = False, reason: str = "removed") -> Removal:
    """A writer may move single entries to the trash. More than that takes an admin."""
    actor.require(WRITE if len(keys) == 1 and not purge else ADMIN)
    _prepare(cache)
    with log.unfinished(actor, "purge entries" if purge else "remove entries", cache):
        if purge:
            _forget_recorded(cache, [key_shapes.any_key(key) for key in keys])
        removed = cache.store.remove(keys, purge=purge, reason=reason)
        syncing.refresh(cache, keys)
        if purge and keys:
            _scrub(cache, keys)
        return _finish(actor, cache, removed, reason, purge=purge)


def matching(cache: Cache, chosen: Filter) -> list[str]:
    """Every key that a filter matches on the disk as it is now."""
    ledger.flush()
    syncing.sync(cache)
    return Selection(cache, chosen, limit=None).keys()


def seal(keys: Iterable[str]) -> str:
    """Stands for a set of entries between the question "remove these?" and its answer."""
    return hashlib.sha256(" ".join(sorted(keys)).encode()).hexdigest()


def remove_matching(actor: Actor, cache: Cache, chosen: Filter, *, purge: bool = False) -> Removal:
    actor.require(ADMIN)
    cache.store.refuse_if_frozen()
    return remove(actor, cache, matching(cache, chosen), purge=purge)


def clear(actor: Actor, cache: Cache, *, purge: bool = False, progress: Progress = no_progress) -> Removal:
    actor.require(ADMIN)
    _prepare(cache)
    with jobs.tracked(actor, cache, "clear", progress) as job, log.unfinished(actor, "clear", cache):
        if cache.registered:
            usage.collect(cache)
        removed = cache.store.remove_all(purge=purge, progress=job)
        if cache.registered:
            history.reset(cache, time.time())
            syncing.sync(cache)
            ShelvedUse.objects.filter(cache=cache).delete()
            if purge:
                steps.blank(steps.attached(cache))
                _scrub(cache)
        removal = _finish(actor, cache, removed, "cleared", purge=purge)
        job.message = " ".join([removal.describe(), *removal.notes])
    return removal


def restore(actor: Actor, cache: Cache, batch: str | None = None) -> Restored:
    actor.require(ADMIN)
    cache.require_writable()
    if not cache.trusted:
        raise AccessDenied(
            f"The trash of {cache.name} may be a stranger's. Trust the cache before you restore from it.", "untrusted"
        )
    _prepare(cache)
    with log.unfinished(actor, "restore", cache):
        restored = cache.store.restore(batch)
        if cache.registered:
            syncing.sync(cache, restored.shards)
        log.record(actor, "restored", cache, counted(restored.count))
    return restored


def describe_restored(restored: Restored) -> str:
    left = f" Left {restored.skipped:,} in the trash, since the cache has newer entries under those keys."
    return f"Restored {counted(restored.count)}.{left if restored.skipped else ''}"


def empty_trash(actor: Actor, cache: Cache) -> int:
    actor.require(ADMIN)
    _prepare(cache)
    with log.unfinished(actor, "empty the trash", cache):
        count = cache.store.empty_trash()
        _scrub(cache)
        log.record(actor, "emptied the trash", cache, counted(count))
    return count


def import_entries(
    actor: Actor,
    cache: Cache,
    candidates: Iterable[merge.Candidate | merge.Skip],
    source: str,
    progress: Progress = no_progress,
) -> merge.Merged:
    actor.require(ADMIN)
    if cache.registered:
        presence.require(cache)
    cache.store.refuse_if_frozen()
    with jobs.tracked(actor, cache, "import", progress) as job, log.unfinished(actor, "import", cache):
        merged = merge.merge(candidates, cache.store, job)
        if cache.registered:
            syncing.sync(cache)
        log.record(actor, "imported", cache, f"{counted(merged.copied)} from {printable(source)}")
        job.message = merged.describe()
    return merged


def freeze(actor: Actor, cache: Cache, progress: Progress = no_progress) -> str:
    """Returns the digest."""
    actor.require(ADMIN)
    presence.require(cache)
    if cache.store.frozen:
        return cache.store.freeze()
    with jobs.tracked(actor, cache, "freeze", progress) as job:
        digest = cache.store.freeze(job)
        log.record(actor, "froze", cache, f"digest {digest}")
        job.message = f"Froze {cache.name}."
    return digest


def unfreeze(actor: Actor, cache: Cache) -> None:
    actor.require(ADMIN)
    presence.require(cache)
    if cache.store.frozen:
        cache.store.unfreeze()
        log.record(actor, "unfroze", cache)


def trust(actor: Actor, cache: Cache, audited_digest: str | None = None) -> str:
    """Returns the digest, which is recorded. With `audited_digest`, only that very content is trusted."""
    actor.require(ADMIN)
    caches.require_registered(cache)
    presence.require(cache)
    with files.explained(f"read {cache.path}"), cache.reader() as reader:
        digest = reader.digest()
    if audited_digest and audited_digest != digest:
        raise BadInput("The cache has changed since that audit. Read the new one, then trust it.", "changed")
    with database.writing():
        if not cache.trusted:
            usage.disregard(cache)
        caches.update(cache, trusted=True, trusted_digest=digest)
        log.record(actor, "trusted", cache, f"digest {digest}")
    return digest


def distrust(actor: Actor, cache: Cache) -> None:
    actor.require(ADMIN)
    if cache.trusted:
        caches.update(cache, trusted=False, trusted_digest="")
        log.record(actor, "stopped trusting", cache)


def _prepare(cache: Cache) -> None:
    presence.require(cache)
    cache.store.refuse_if_frozen()
    ledger.flush()


def _finish(actor: Actor, cache: Cache, removed: Removed, reason: str, *, purge: bool) -> Removal:
    if removed.count or reason == "cleared":
        what = removed.keys[0] if len(removed.keys) == 1 else counted(removed.count)
        log.record(actor, reason, cache, f"{what}, purged" if purge else what)
    notes = _stand_ins(cache, removed.keys)
    if reason == "cleared" and cache.store.fallback and open_reader(cache.store.fallback).shards():
        notes.append("The fallback directory is as it was, and will answer for the entries that it holds.")
    if purge and reason == "cleared" and (left := cache.store.trash.count()):
        notes.append(f"The trash still holds {counted(left)} from earlier removals. Empty it to delete those too.")
    return Removal(removed.count, removed.keys, removed.batch, notes)


def _forget_recorded(cache: Cache, keys: Sequence[str]) -> None:
    """An attached recording repeats the replies, so a purge takes its steps for them too."""
    if cache.registered and steps.attached(cache).exists():
        for batch in syncing.batched(keys):
            entries = filter(None, (look_up([cache.store.read], key, None, expect_json=False) for key in batch))
            matches = [text_match(entry.reply.model, entry.reply.text) for entry in entries]
            steps.blank(steps.under_keys(cache, batch) | steps.attached(cache).filter(key="", match__in=matches))


def _scrub(cache: Cache, keys: Sequence[str] = ()) -> None:
    """Leave no text of removed entries in the database's files. A stored audit quotes some.

    This runs also where no file was found: an earlier purge may have failed after it deleted them.
    """
    if cache.registered:
        for batch in syncing.batched(keys):
            ShelvedUse.objects.filter(cache=cache, key__in=batch).delete()
        Audit.objects.filter(cache=cache).delete()
        search.compact(cache.pk)
        database.scrub()


def _stand_ins(cache: Cache, removed: Sequence[str]) -> list[str]:
    """A key does not reveal its legacy key, so any legacy entry that is left might be the one."""
    current = [key for key in removed if not key_shapes.is_legacy(key)]
    notes, fallback = [], cache.store.fallback
    if fallback and (held := sum(map(DirectoryStore(fallback).holds, removed))):
        notes.append(f"The fallback directory holds {counted(held)} under the same keys, and will answer with them.")
    if current and (_has_legacy(cache) or (fallback and _legacy_on_disk(fallback))):
        notes.append("A legacy entry for the same request may answer in place of a removed one.")
    return notes


def _has_legacy(cache: Cache) -> bool:
    if cache.registered and not cache.indexing:
        return cache.groups.filter(legacy=True).exists()
    return _legacy_on_disk(cache.path)


def _legacy_on_disk(root: str) -> bool:
    with suppress(OSError):
        return any(map(key_shapes.is_legacy, open_reader(root).all_keys()))
    return False
