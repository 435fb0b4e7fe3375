"""Changes to a registered cache: the store's own operations, with access, a job, the log and the index around them."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from django.db.models import F
from django.db.models.functions import Coalesce, Greatest

from cacheapp.audit import inspection
from cacheapp.audit.hidden import printable
from cacheapp.audit.recording import text_match
from cacheapp.core.errors import AccessDenied, BadInput
from cacheapp.core.keys import any_key, listed_key
from cacheapp.core.keyset import KeySet
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.wording import counted
from cacheapp.runs import pins, upkeep
from cacheapp.runs.record import RunHeader
from cacheapp.runs.replies import current_keys
from cacheapp.server import database, run_records
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, WRITE, Actor
from cacheapp.server.background import jobs
from cacheapp.server.background.jobs import Tracker
from cacheapp.server.caches import registry
from cacheapp.server.index import indexer, tables
from cacheapp.server.index.browse import Selection
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import Audit, IndexedCall, IndexedEntry, RegisteredCache, ShelvedUse
from cacheapp.server.recordings import steps
from cacheapp.server.stats import history, sizes, usage
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.base import Capability
from cacheapp.stores.removal import CHOSEN_BY_A_PERSON, Removal
from cacheapp.stores.retention import FREED_LATER, PruneCandidate, PrunePlan, PruneRule
from cacheapp.stores.trash import Restored
from cacheapp.transfer import importing
from cacheapp.transfer.importing import Imported
from cacheapp.transfer.offers import Offer
from cacheapp.transfer.selected import Selected


@dataclass(frozen=True, slots=True)
class Changes:
    """One actor's changes to one cache. The methods that a `Store` has too take the same arguments."""

    actor: Actor
    cache: RegisteredCache

    def matching(self, chosen: Filter) -> list[str]:
        """Every key that a filter matches on the disk as it is now."""
        ledger.flush()
        indexer.sync(self.cache)
        keys = Selection(self.cache, chosen, limit=None).keys()
        if chosen.run:
            # The index knows no hash for older entries and records.
            return sorted(current_keys(self.cache.store, run_records.read(self.cache, chosen.run)).intersection(keys))
        return keys

    def plan_prune(self, rule: PruneRule, padding: float = 0) -> PrunePlan:
        """Choose the entries to prune, but none of a pinned or live run. `padding` is added to each one's size."""
        self.actor.require(ADMIN)
        cache = self.cache
        cache.store.require("remove")
        ledger.flush()
        indexer.sync(cache)
        if cache.trusted and rule.caveat:
            usage.note_uses_by_runs(cache)
        used = Greatest(Coalesce("last_used", "created"), "created")
        indexed = IndexedEntry.objects.filter(cache=cache).annotate(used=used).order_by("-used")
        rows = indexed.values_list("key", "created", "used", F("size") + math.ceil(padding))
        return rule.choose(lambda: map(PruneCandidate._make, rows.iterator()), self.spared().covers)

    def spared(self) -> pins.Spared:
        run_records.move_pins(self.cache)
        return pins.spared(self.cache.store)

    def pin_warning(self, keys: Collection[str] | None, *, purge: bool = False) -> str | None:
        """Says so if removing these keys, or with None all, would take replies of pinned runs."""
        run_records.move_pins(self.cache)
        return pins.warning(self.cache.store, keys, purge=purge)

    def remove(
        self,
        chosen: Iterable[str],
        *,
        purge: bool = False,
        reason: str = "removed",
        progress: Progress = no_progress,
        rule: str = "",
        pinned: bool = False,
    ) -> Removal:
        """Remove entries. A writer may trash one at a time; more takes an admin, and is a job.

        `rule` says for the log how they were chosen. With `pinned`, an admin confirms taking replies of pinned runs.
        """
        cache, keys = self.cache, KeySet.of(chosen, any_key if self.cache.store.format.is_native else listed_key)
        self._prepare("remove", WRITE if len(keys) == 1 and not (purge or pinned) else ADMIN)
        if reason in CHOSEN_BY_A_PERSON:
            pins.require_confirmed(cache.store, keys, purge=purge, pinned=pinned)
        else:
            spared = self.spared()
            keys = KeySet(key for key in keys if key not in spared)
        kind = "prune" if reason == "pruned" else "removal" if len(keys) > 1 else None
        with self._job(kind, "purge entries" if purge else "remove entries", progress) as job:
            if purge:
                self._forget_recorded(keys)
            removal = pins.remove_entries(cache.store, keys, pinned=pinned, purge=purge, reason=reason, progress=job)
            # Another tool may hold several entries in what was removed.
            keys.update(() if cache.store.format.is_native else removal.keys)
            indexer.refresh(cache, keys)
            if purge and keys:
                self._scrub(keys)
            removal.note_legacy(self._has_legacy)
            removal.notes.extend([FREED_LATER] * bool(removal.batch and reason == "pruned"))
            if removal.count:
                self._log_removal(removal, reason, rule)
            job.message, job.batch = removal.describe(), removal.batch
        return removal

    def clear(
        self,
        *,
        purge: bool = False,
        progress: Progress = no_progress,
        only: Collection[str] | None = None,
        pinned: bool = False,
    ) -> Removal:
        cache = self.cache
        self._prepare("remove")
        pins.require_confirmed(cache.store, only, purge=purge, pinned=pinned)
        with self._job("clear", "clear", progress) as job:
            usage.collect(cache)
            removal = pins.remove_entries(cache.store, None, pinned=pinned, purge=purge, progress=job, only=only)
            if not removal.cancelled:
                history.reset(cache, time.time())
            indexer.sync(cache)
            if not removal.cancelled:
                ShelvedUse.objects.filter(cache=cache).delete()
            if purge:
                steps.blank(steps.attached(cache))
                self._scrub()
            self._log_removal(removal, "cleared")
            job.message, job.batch = removal.describe(), removal.batch
        return removal

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        cache = self.cache
        self._prepare("remove")
        if not cache.trusted:
            raise AccessDenied(
                f"The trash of {cache.name} may be a stranger's. Trust the cache before you restore from it.",
                "untrusted",
            )
        with self._job("restore", "restore", progress) as job:
            restored = cache.store.restore(batch, job, replace=replace)
            indexer.sync(cache, restored.shards)
            self._log("restored", counted(restored.count) + ", in place of newer ones" * replace)
            job.message = restored.describe()
        return restored

    def empty_trash(self, selection: str | None = None) -> int:
        self._prepare("remove")
        with log.unfinished(self.actor, "empty the trash", self.cache):
            count = self.cache.store.empty_trash(selection)
            upkeep.drop_unnamed_versions(self.cache.store)
            self._scrub()
            self._log("emptied the trash", counted(count))
        sizes.measure_if_small(self.cache)
        return count

    def delete_run(self, header: RunHeader) -> int:
        """Delete a run's record. Returns how many earlier versions went with it."""
        self._prepare("write")
        versions = upkeep.delete_run(self.cache.store, header)
        run_records.IndexedRunLog(self.cache).drop_deleted()
        self._log("deleted a run", printable(header.label))
        sizes.measure_if_small(self.cache)
        return versions

    def import_entries(
        self, offers: Iterable[Offer], source: str, progress: Progress = no_progress, what: Selected | None = None
    ) -> Imported:
        """Copy entries in. Their prompts come along only if the cache keeps prompts."""
        what = replace(what or Selected(), prompts=self.cache.keep_prompts)
        work = partial(importing.import_entries, offers, self.cache.store, source, what=what)
        return self.copy_in(work, source, progress)

    def copy_in(self, work: Callable[[Progress], Imported], source: str, progress: Progress) -> Imported:
        """Run an import or a pull as a job."""
        self._prepare("write")
        with self._job("import", "import", progress) as job:
            imported = work(job)
            indexer.sync(self.cache)
            skipped = f", {len(imported.skipped):,} skipped" if imported.skipped else ""
            self._log("imported", f"{counted(imported.copied)} from {printable(source)}{skipped}")
            job.message = " ".join([imported.describe(), *imported.first_skips()])
        return imported

    def freeze(self, progress: Progress = no_progress) -> str:
        self.actor.require(ADMIN)
        store = self.cache.store.require("freeze")
        store.require_present()
        if store.frozen:
            return store.freeze()
        with jobs.tracked(self.cache, "freeze", self.actor.name, progress) as job:
            digest = store.freeze(job)
            self._log("froze", f"digest {digest}")
            job.message = f"Froze {self.cache.name}."
        return digest

    def unfreeze(self) -> None:
        self.actor.require(ADMIN)
        was_frozen = self.cache.store.frozen
        self.cache.store.unfreeze()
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
        run_records.move_pins(self.cache)
        ledger.flush()

    @contextmanager
    def _job(self, kind: str | None, verb: str, progress: Progress) -> Iterator[Tracker]:
        tracked = jobs.tracked(self.cache, kind, self.actor.name, progress) if kind else nullcontext(Tracker(progress))
        with tracked as job, log.unfinished(self.actor, verb, self.cache):
            yield job
        sizes.measure_if_small(self.cache)

    def _log(self, action: str, detail: str = "") -> None:
        log.record(self.actor, action, self.cache, detail)

    def _log_removal(self, removal: Removal, reason: str, rule: str = "") -> None:
        what = next(iter(removal.keys)) if len(removal.keys) == 1 else counted(removal.count)
        detail = what + f" ({rule})" * bool(rule) + ", purged" * removal.purged + ", then cancelled" * removal.cancelled
        log.record(self.actor, reason, self.cache, detail, removal.batch)

    def _forget_recorded(self, keys: Iterable[str]) -> None:
        """Blank the steps of attached recordings that repeat these entries' replies."""
        cache = self.cache
        if steps.attached(cache).exists():
            for batch in indexer.batched(keys):
                reader = cache.store.reader()
                entries = (found.entry for found in inspection.inspect_all(reader.pending(reader.held(batch))))
                matches = [text_match(entry.reply.model, entry.reply.text) for entry in entries if entry]
                steps.blank(steps.under_keys(cache, batch) | steps.attached(cache).filter(key="", match__in=matches))

    def _scrub(self, keys: Iterable[str] = ()) -> None:
        """Leave no text of removed entries in the database's files. A stored audit quotes some.

        This runs also where no file was found: an earlier purge may have failed after it deleted them.
        """
        for batch in indexer.batched(keys):
            ShelvedUse.objects.filter(cache=self.cache, key__in=batch).delete()
        Audit.objects.filter(cache=self.cache).delete()
        self.cache.activity.exclude(request="").update(request="")
        IndexedCall.objects.filter(run__cache=self.cache, cause__isnull=False).update(cause=None)
        tables.scrub(self.cache)

    def _has_legacy(self) -> bool:
        store = self.cache.store
        if self.cache.indexing:
            return store.has_legacy_entries()
        return self.cache.groups.filter(legacy=True).exists() or bool(
            store.fallback and store.fallback.has_legacy_entries()
        )
