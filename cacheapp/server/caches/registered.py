"""The handle on a registered cache: the same operations, with access, a job, the log and the index around them."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

from django.db.models import F, Q
from django.db.models.functions import Coalesce, Greatest
from django.db.models.lookups import GreaterThan

from cacheapp.core.errors import AccessDenied, BadInput, NotFound
from cacheapp.core.keys import any_key, listed_key
from cacheapp.core.keyset import KeySet
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.wording import counted, printable
from cacheapp.providers.spending import Savings, Spend
from cacheapp.runs import pins, upkeep
from cacheapp.runs.explanation import Explanation
from cacheapp.runs.record import RunHeader, RunRecord
from cacheapp.server import database, old_pins
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, WRITE, Actor
from cacheapp.server.background import jobs
from cacheapp.server.background.jobs import Tracker
from cacheapp.server.caches import registry, runs, scrubbing
from cacheapp.server.caches.handle import CacheFacts, CacheHandle
from cacheapp.server.caches.summary import summarise_now
from cacheapp.server.caches.sweeping import SWEEPER, Sweep
from cacheapp.server.index import indexer
from cacheapp.server.index.browse import Selection
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import IndexedEntry, LogLine, RegisteredCache, ShelvedUse
from cacheapp.server.recordings import steps
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import history, usage
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.base import Capability
from cacheapp.stores.removal import CHOSEN_BY_A_PERSON, Purge, Removal
from cacheapp.stores.retention import OPTIONS, PruneCandidate, PrunePlan, PruneRule
from cacheapp.stores.trash import Restored
from cacheapp.transfer.importing import Imported


class RegisteredHandle(CacheHandle):
    """One actor's handle on one cache."""

    def __init__(self, actor: Actor, cache: RegisteredCache) -> None:
        super().__init__(cache.store)
        self.actor, self.cache, self.trusted = actor, cache, cache.trusted

    @property
    def keeps_prompts(self) -> bool:
        return self.cache.keep_prompts

    def describe(self) -> CacheFacts:
        return summarise_now(self.cache).facts

    def savings(self) -> Savings:
        return history.savings(self.cache)

    def spending(self) -> list[Spend]:
        ledger.flush()
        return history.spending(self.cache)

    def matching(self, chosen: Filter) -> list[str]:
        ledger.flush()
        indexer.sync(self.cache)
        keys = Selection(self.cache, chosen, limit=None).keys()
        # The index knows no hash for older entries and records.
        return keys if (of_run := self._keys_of_run(chosen)) is None else sorted(of_run.intersection(keys))

    @cached_property
    def runs(self) -> IndexedRunLog:
        return IndexedRunLog(self.cache)

    def recordings(self) -> list[RunRecord]:
        return list(self.runs.recordings.values())

    def explain(self, record: RunRecord, progress: Progress = no_progress) -> list[Explanation]:
        if self.cache.indexing:
            return super().explain(record, progress)
        indexer.sync(self.cache, progress=progress)
        return runs.explain_for_good(self.cache, record)

    def pin(self, reference: str) -> None:
        self.actor.require(ADMIN)
        record = self.runs.find_record(reference, requests=True, complete=True)
        if upkeep.pin_run(self.store, record, requests=self.keeps_prompts):
            self._log("pinned a run", printable(f"{record.header.name or ''} {record.header.id}".strip()))

    def unpin(self, reference: str) -> None:
        self.actor.require(ADMIN)
        was_here = reference and self.cache.pins.filter(Q(run=reference) | Q(name=reference)).delete()[0]
        with suppress(*[NotFound] * bool(was_here)):
            super().unpin(reference)
        registry.update(self.cache, sweep_error="")
        self._log("unpinned a run", printable(reference))

    def pinned(self) -> list[pins.Pin]:
        return old_pins.move_and_list(self.cache)

    def limit(self) -> dict[str, Any]:
        values = {name: getattr(self.cache, name) for name in OPTIONS}
        return super().limit() | values | {"problem": self.cache.sweep_error or None}

    def preview_limit(self, rule: PruneRule) -> dict[str, Any]:
        self._require_limitable()
        return Sweep(self, self.cache, rule).preview()

    def set_limit(self, rule: PruneRule | None) -> None:
        """Set the limit, or with None lift it. The server's watcher applies it."""
        self._require_limitable() if rule else self.actor.require(ADMIN)
        if rule != self.cache.limit:
            values = {name: getattr(rule, name, None) for name in OPTIONS}
            values |= {"limit_tightened": time.time()} if rule and self.cache.is_tighter(rule) else {}
            registry.update(self.cache, sweep_error="", **values)
            self._log("set a limit" if rule else "lifted the limit", rule.describe() if rule else "")

    def _require_limitable(self) -> None:
        self.actor.require(ADMIN)
        self.store.require_changeable("remove")
        self.require_trusted()

    def plan_prune(self, rule: PruneRule, padding: float = 0) -> PrunePlan:
        self.actor.require(ADMIN)
        cache = self.cache
        cache.store.require("remove")
        ledger.flush()
        indexer.sync(cache)
        if cache.trusted and rule.caveat:
            usage.note_uses_by_runs(cache)
        used = Greatest(Coalesce("last_used", "created"), "created")
        indexed = (
            IndexedEntry.objects.filter(cache=cache).annotate(used=used).order_by(GreaterThan(F("used"), 0), "-used")
        )
        rows = indexed.values_list("key", "created", "used", F("size") + math.ceil(padding))
        return rule.choose(lambda: map(PruneCandidate._make, rows.iterator()), self.spared().covers)

    def spared(self) -> pins.Spared:
        old_pins.move(self.cache)
        return super().spared()

    def _purge_options(self, purge: bool, rule: Filter | str = "") -> Purge | None:
        old_pins.move(self.cache)
        return super()._purge_options(purge, rule)

    def remove(
        self,
        keys: Collection[str],
        *,
        purge: bool = False,
        reason: str = "removed",
        rule: Filter | str = "",
        pinned: bool = False,
        progress: Progress = no_progress,
    ) -> Removal:
        """A writer may move entries to the trash by their keys. All else takes an admin."""
        cache, keys = self.cache, KeySet.of(keys, any_key if self.store.format.is_native else listed_key)
        self._prepare("remove", ADMIN if purge or pinned or reason != "removed" else WRITE)
        if reason in CHOSEN_BY_A_PERSON:
            self.require_confirmed(keys, purge=purge, pinned=pinned, rule=rule)
        kind = "prune" if reason == "pruned" else "removal" if len(keys) > 1 else None
        with self._job(kind, "purge entries" if purge else "remove entries", progress) as job:
            if purge:
                scrubbing.blank_recorded(cache, keys)
            removal = super().remove(keys, purge=purge, reason=reason, rule=rule, pinned=pinned, progress=job)
            # Another tool may hold several entries in what was removed.
            keys.update(() if self.store.format.is_native else removal.keys)
            indexer.refresh(cache, keys)
            if purge and (removal.count or reason in CHOSEN_BY_A_PERSON):
                scrubbing.scrub(cache, keys)
            if removal.count or removal.notes:
                self._log_removal(removal, reason, rule if isinstance(rule, str) else rule.describe(purge=purge))
            job.message, job.batch = removal.describe(), removal.batch
        return removal

    def clear(
        self,
        *,
        purge: bool = False,
        only: Collection[str] | None = None,
        pinned: bool = False,
        progress: Progress = no_progress,
    ) -> Removal:
        cache = self.cache
        self._prepare("remove")
        self.require_confirmed(None if purge else only, purge=purge, pinned=pinned)
        with self._job("clear", "clear", progress) as job:
            usage.collect(cache)
            removal = super().clear(purge=purge, only=only, pinned=pinned, progress=job)
            if not removal.cancelled:
                history.reset(cache, time.time())
            indexer.sync(cache)
            if not removal.cancelled:
                # Each entry's last use stays, for when the clear is undone.
                shelved = ShelvedUse.objects.filter(cache=cache)
                shelved.delete() if purge else shelved.update(hits=0)
            if purge:
                steps.blank(steps.attached(cache))
                scrubbing.scrub(self.cache)
            self._log_removal(removal, "cleared")
            job.message, job.batch = removal.describe(), removal.batch
        return removal

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        """Of an untrusted cache's trash, only what was removed through this server can come back."""
        cache = self.cache
        self._prepare("remove")
        if not (cache.trusted or (batch and LogLine.objects.filter(cache=cache, batch=batch).exists())):
            raise AccessDenied(
                f"The trash of {cache.name} may be a stranger's. Trust the cache before you restore from it.",
                "untrusted",
            )
        with self._job("restore", "restore", progress) as job:
            restored = super().restore(batch, job, replace=replace)
            indexer.sync(cache, restored.shards)
            what = counted(restored.lifted, "tombstone") + " lifted" if restored.lifted else counted(restored.count)
            self._log("restored", what + ", in place of newer ones" * replace)
            job.message = restored.describe()
        return restored

    def empty_trash(self, selection: str | None = None) -> int:
        self._prepare("remove")
        with log.unfinished(self.actor, "empty the trash", self.cache):
            count = super().empty_trash(selection)
            scrubbing.scrub(self.cache)
            self._log("emptied the trash", counted(count))
        history.measure_if_small(self.cache)
        return count

    def delete_run(self, header: RunHeader) -> int:
        self._prepare("write")
        versions = super().delete_run(header)
        self.runs.drop_deleted()
        self._log("deleted a run", printable(header.label))
        history.measure_if_small(self.cache)
        return versions

    def copy_in(self, work: Callable[[Progress], Imported], source: str, progress: Progress) -> Imported:
        self._prepare("write")
        with self._job("import", "import", progress) as job:
            imported = work(job)
            indexer.sync(self.cache)
            skipped = f", {len(imported.skipped):,} skipped" if imported.skipped else ""
            self._log("imported", f"{counted(imported.copied)} from {printable(source)}{skipped}")
            job.message = imported.describe()
            job.skipped = imported.first_skips() if imported.skipped else None
        return imported

    def freeze(self, progress: Progress = no_progress) -> str:
        self.actor.require(ADMIN)
        store = self.cache.store.require("freeze")
        store.require_present()
        if store.frozen:
            return super().freeze()
        with jobs.tracked(self.cache, "freeze", self.actor.name, progress) as job:
            digest = super().freeze(job)
            self._log("froze", f"digest {digest}")
            job.message = f"Froze {self.cache.name}."
        return digest

    def unfreeze(self) -> None:
        self.actor.require(ADMIN)
        was_frozen = self.cache.store.frozen
        super().unfreeze()
        if was_frozen:
            self._log("unfroze")

    def trust(self, audited_digest: str | None = None) -> str:
        """Let the cache answer look-ups, and record its digest. With `audited_digest`, only if that still holds."""
        cache = self.cache
        self.actor.require(ADMIN)
        digest = cache.store.digest()
        if audited_digest and audited_digest != digest:
            raise BadInput("The cache has changed since that audit. Read the new one, then trust it.", "changed")
        with database.write_transaction():
            if not cache.trusted:
                usage.disregard(cache)
            registry.update(cache, trusted=True, trusted_digest=digest)
            self._log("trusted", f"digest {digest}")
        return digest

    def distrust(self) -> None:
        self.actor.require(ADMIN)
        if self.cache.trusted:
            registry.update(self.cache, trusted=False, trusted_digest="")
            self._log("stopped trusting")

    def _prepare(self, capability: Capability, role: str = ADMIN) -> None:
        self.actor.require(role)
        self.cache.store.require_changeable(capability)
        old_pins.move(self.cache)
        ledger.flush()

    @contextmanager
    def _job(self, kind: str | None, verb: str, progress: Progress) -> Iterator[Tracker]:
        tracked = jobs.tracked(self.cache, kind, self.actor.name, progress) if kind else nullcontext(Tracker(progress))
        with tracked as job, log.unfinished(self.actor, verb, self.cache):
            yield job
        history.measure_if_small(self.cache)

    def _log(self, action: str, detail: str = "") -> None:
        log.record(self.actor, action, self.cache, detail)

    def _log_removal(self, removal: Removal, reason: str, rule: str = "") -> None:
        what = next(iter(removal.keys)) if len(removal.keys) == 1 else counted(removal.count)
        detail = what + f" ({rule})" * bool(rule) + ", purged" * removal.purged + ", then cancelled" * removal.cancelled
        log.record(self.actor, reason, self.cache, detail, removal.batch)

    def _has_legacy_entries(self) -> bool:
        if self.cache.indexing:
            return super()._has_legacy_entries()
        fallback = self.store.fallback
        keys = IndexedEntry.objects.filter(group__in=self.cache.groups.filter(legacy=True)).values_list(
            "key", flat=True
        )
        with self.store.reader() as reader:
            # The index may still list those that were just removed.
            return any(map(reader.holds, keys.iterator())) or bool(fallback and fallback.has_legacy_entries())


def sweep(cache: RegisteredCache) -> bool:
    """Apply the cache's limit, unless it is frozen or untrusted. Returns whether a run is going, and so more may go."""
    if cache.limit is None or not cache.trusted or cache.store.frozen:
        return False
    return Sweep(RegisteredHandle(SWEEPER, cache), cache, cache.limit).apply()
