"""The one handle on a cache, through which commands, pages and REST read and change it.

This class is for a cache that is only files. `registered` adds access, jobs, the log and the index around the same
methods, and `remote` has a server do the work. None of this module needs Django.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

from cacheapp.core import wording
from cacheapp.core.counts import Counts, hit_rate
from cacheapp.core.errors import NotFound, ReadOnly
from cacheapp.core.jsontypes import about
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats.interface import EntryBytes
from cacheapp.providers.spending import Savings, Spend, priced_savings, priced_spend
from cacheapp.runs import pins, purging, upkeep
from cacheapp.runs.explainer import Explainer
from cacheapp.runs.explanation import Explanation
from cacheapp.runs.log import log_of, uses
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.record import MISS, RunHeader, RunRecord
from cacheapp.runs.replies import current_keys, require_all_current, with_hashes
from cacheapp.runs.scanning import ScannedIndex
from cacheapp.server.registrations import own_prices, require_trusted
from cacheapp.stores import retention
from cacheapp.stores.base import Store
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.opener import Source
from cacheapp.stores.removal import Purge, Removal
from cacheapp.stores.retention import PrunePlan, PruneRule
from cacheapp.stores.trash import Restored
from cacheapp.stores.versions import HASH_DIGITS
from cacheapp.transfer import call_rows
from cacheapp.transfer.importing import Imported, Importer
from cacheapp.transfer.selected import Selected
from cacheapp.transfer.sync import import_source

if TYPE_CHECKING:
    from cacheapp.server.index.filters import Filter


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheFacts:
    """A cache's size, state and counters."""

    name: str
    format: str
    frozen: bool
    trusted: bool = True
    entries: Annotated[int, about("Entry files, usable or not.")]
    bytes: Annotated[int, about("The sum of their sizes.")]
    disk_bytes: Annotated[int | None, about("On the disk, trash included, as last measured.")] = None
    trash_bytes: int | None = None
    hits: int
    misses: int
    writes: int
    legacy_hits: int
    hit_rate: Annotated[float | None, about("Null when no look-up is recorded.")] = None
    missing: bool = False
    indexing: Annotated[bool, about("While true, `entries` and `bytes` are still growing.")] = False
    keep_prompts: bool = False
    verdict: Annotated[str | None, about("Of the last audit: clean, review or unsafe.")] = None

    def state(self, store: Store) -> list[str]:
        """In words, for people."""
        flags = {"missing": self.missing, "untrusted": not self.trusted, "frozen": self.frozen}
        flags |= {"read-only": not store.can.remove, "indexing": self.indexing}
        return [word for word, holds in flags.items() if holds] or ["open"]


class CacheHandle:
    trusted = True

    def __init__(self, store: Store) -> None:
        self.store = store

    @property
    def name(self) -> str:
        return self.store.name

    @property
    def files(self) -> FileStore:
        if not isinstance(self.store, FileStore):
            raise ReadOnly(f"{self.name} is {self.store.refusal}.")
        return self.store

    @property
    def keeps_prompts(self) -> bool:
        return self.store.keeps_prompts()

    def require_trusted(self) -> None:
        require_trusted(self.name, self.trusted)

    # What it holds.

    def describe(self) -> CacheFacts:
        store, use, counts = self.store, self.files.disk_use(), self._usage
        return CacheFacts(
            name=self.name,
            format=store.format.name,
            frozen=store.frozen,
            **asdict(store.size()),
            disk_bytes=use.total,
            trash_bytes=use.trash,
            **counts.totals(),
            hit_rate=hit_rate(counts.hits, counts.misses),
        )

    def savings(self) -> Savings:
        return priced_savings(self._usage.saved, self._usage.hits, own_prices())

    def spending(self) -> list[Spend]:
        """What its replies cost, by day, token and model."""
        reports = self.store.usage.read() if self.store.usage else []
        rows = ((wording.day(each.modified), "", *spent) for each in reports for spent in each.totals.spent.items())
        return priced_spend(rows, own_prices())

    def matching(self, chosen: "Filter") -> list[str]:
        """Every key that a filter matches in the cache as it is now."""
        from cacheapp.server.index import scan

        return scan.matching(self.store, chosen, self._keys_of_run(chosen))

    def select(self, chosen: "Filter | None" = None, ticked: Sequence[str] = (), *, prompts: bool = True) -> Selected:
        """What an export or a copy takes: the ticked entries, or those that a filter matches, or all."""
        self.store.require_present()
        if ticked or (chosen and chosen.params().keys() - {"in", "run"}):
            if chosen and chosen.run and not ticked:
                require_all_current(self.store, self.runs.find_record(chosen.run))
            return self._with_recordings(Selected(ticked or (self.matching(chosen) if chosen else []), prompts))
        if chosen:
            return self.select_run(self.runs.find_record(chosen.run, requests=prompts, complete=True), prompts=prompts)
        return self._with_recordings(Selected(prompts=prompts))

    def select_run(self, record: RunRecord, *, prompts: bool) -> Selected:
        return self._with_recordings(Selected.of_run(self.store, record, prompts=prompts))

    # Its runs.

    @cached_property
    def runs(self) -> RunLog:
        return log_of(self.store)

    def recordings(self) -> list[RunRecord]:
        """The harnessr recordings that are attached to it."""
        return []

    def explain(self, record: RunRecord, progress: Progress = no_progress) -> list[Explanation]:
        """Why each of a run's calls missed."""
        index = ScannedIndex(self.store)
        if any(call.outcome == MISS and not call.cause for call in record.calls):
            index.read_in_parallel(progress)
        return list(Explainer(self.store, index).explain(record))

    def delete_run(self, header: RunHeader) -> int:
        """Delete a run's record. Returns how many earlier versions went with it."""
        return upkeep.delete_run(self.store, header)

    def pin(self, reference: str) -> None:
        """Pin a run by its id. A name stands for the run that is its latest now."""
        upkeep.pin_run(self.store, self.runs.find_record(reference, complete=True), requests=False)

    def unpin(self, reference: str) -> None:
        pins.remove(self.store, reference)

    def pinned(self) -> list[pins.Pin]:
        return pins.listed(self.store)

    # Removing entries, and bringing them back.

    def pin_warning(
        self, keys: Collection[str] | None, *, purge: bool = False, rule: "Filter | str" = ""
    ) -> str | None:
        """Says so if removing these keys, or with None all, would take replies of pinned runs."""
        return pins.warning(self.store, keys, purge=self._purge_options(purge, rule))

    def require_confirmed(
        self, keys: Collection[str] | None, *, purge: bool, pinned: bool, rule: "Filter | str" = ""
    ) -> None:
        """Raise `Pinned` if there is a `pin_warning` that `pinned` does not confirm."""
        pins.require_confirmed(self.store, keys, purge=self._purge_options(purge, rule), pinned=pinned)

    def spared(self) -> pins.Spared:
        """What no removal by a rule takes."""
        return pins.spared(self.store)

    def plan_prune(self, rule: PruneRule, padding: float = 0) -> PrunePlan:
        """Choose the entries to prune, but none of a pinned or live run. `padding` is added to each one's size."""
        return rule.choose(retention.candidates_in(self.store, uses(self.runs)), self.spared().covers)

    def remove(
        self,
        keys: Collection[str],
        *,
        purge: bool = False,
        reason: str = "removed",
        rule: "Filter | str" = "",
        pinned: bool = False,
        progress: Progress = no_progress,
    ) -> Removal:
        """Remove entries. `rule` says how they were chosen, and `pinned` confirms taking replies of pinned runs."""
        options: dict[str, Any] = {"purge": self._purge_options(purge, rule), "reason": reason, "progress": progress}
        chosen = None if isinstance(rule, str) else rule
        options |= {"filter": chosen.params()} if chosen and self.store.rest else {}
        removal = pins.remove_entries(self.store, keys, pinned=pinned, **options)
        if chosen and isinstance(self.store, DirectoryStore) and not (purge or removal.cancelled):
            removal.note_retracted(*self.store.retract_versions(self._matcher(chosen), removal.batch))
        removal.note_legacy(self._has_legacy_entries)
        removal.notes.extend([retention.FREED_LATER] * bool(removal.batch and reason == "pruned"))
        return removal

    def clear(
        self,
        *,
        purge: bool = False,
        only: Collection[str] | None = None,
        pinned: bool = False,
        progress: Progress = no_progress,
    ) -> Removal:
        """Remove every entry, or with `only` those that were counted for a confirmation."""
        return pins.remove_entries(
            self.store, None, pinned=pinned, purge=self._purge_options(purge), progress=progress, only=only
        )

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        return self.files.restore(batch, progress, replace=replace)

    def empty_trash(self, selection: str | None = None) -> int:
        count = self.files.empty_trash(selection)
        upkeep.drop_unnamed_versions(self.store)
        return count

    # Its standing limit, which only a server applies.

    def limit(self) -> dict[str, Any]:
        """In the form that REST gives it."""
        pinned = [pin._asdict() for pin in self.pinned()]
        return dict.fromkeys(retention.OPTIONS) | {"pinned": pinned, "problem": None}

    def preview_limit(self, rule: PruneRule) -> dict[str, Any]:
        """What a sweep would do now, in the form that REST gives it."""
        raise self._unregistered()

    def set_limit(self, rule: PruneRule | None) -> None:
        raise self._unregistered()

    # Other changes.

    def import_from(
        self,
        location: str,
        name: str,
        progress: Progress = no_progress,
        select: Callable[[Source], Selected] = lambda source: Selected(),
    ) -> Imported:
        """Copy in a cache, an archive or a file of JSON. Prompts come along only if this cache keeps them."""

        def importer_for(source: Source | None) -> Importer:
            return Importer(self.store, replace(select(source) if source else Selected(), prompts=self.keeps_prompts))

        return self.copy_in(partial(import_source, location, name, importer_for), name, progress)

    def copy_in(self, work: Callable[[Progress], Imported], source: str, progress: Progress) -> Imported:
        """Run an import, a push or a pull that has this cache as its target."""
        return work(progress)

    def freeze(self, progress: Progress = no_progress) -> str:
        """Refuse every change from now on. Returns the digest."""
        return self._directory.freeze(progress)

    def unfreeze(self) -> None:
        self._directory.unfreeze()

    @property
    def _directory(self) -> DirectoryStore:
        store = self.store.require("freeze")
        assert isinstance(store, DirectoryStore)
        return store

    @cached_property
    def _usage(self) -> Counts:
        return self.store.usage.totals() if self.store.usage else Counts()

    def _purge_options(self, purge: bool, rule: "Filter | str" = "") -> Purge | None:
        """A purge also covers the old copies that its filter matches, and the commands that repeat what goes."""
        if not purge:
            return None
        from cacheapp.server.index import scan

        chosen, medium = None if isinstance(rule, str) else rule, self.store.medium
        reach = Purge(self._matcher(chosen) if chosen and not self.store.rest else None)
        is_searched_for = partial(scan.is_found_in, chosen) if chosen else lambda word: False
        return replace(reach, before=partial(purging.blank_commands, medium, is_searched_for)) if medium else reach

    def _matcher(self, chosen: "Filter") -> Callable[[EntryBytes], bool]:
        """Tests a copy that is in no index: one in the trash, or an earlier version."""
        from cacheapp.server.index import scan

        calls = with_hashes(self.store, self.runs.find_record(chosen.run)) if chosen.run else None
        among = None if calls is None else {(call.key, call.ref.reply[:HASH_DIGITS]) for call in calls}
        return scan.matcher(chosen, among)

    def _keys_of_run(self, chosen: "Filter") -> set[str] | None:
        return current_keys(self.store, self.runs.find_record(chosen.run)) if chosen.run else None

    def _with_recordings(self, what: Selected) -> Selected:
        recordings = self.recordings()
        calls = [call for record in recordings for call in record.calls if call.key and call.request]
        prompts = {call.key: call_rows.prompt_of(call, None) for call in reversed(calls)}
        return replace(what, recordings=recordings, recorded_prompts=prompts)

    def _has_legacy_entries(self) -> bool:
        return self.store.has_legacy_entries()

    def _unregistered(self) -> NotFound:
        return NotFound(f"{self.store.location} is not registered. Register it with `cacheapp add`.")
