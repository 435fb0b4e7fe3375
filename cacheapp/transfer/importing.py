"""Copies sound entries, and the records of runs, into a cache. Import, push and pull all end here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, cast

from cacheapp.audit.findings import KINDS, NOTE
from cacheapp.core import secrets
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_BATCH, MIB
from cacheapp.core.progress import Progress, is_cancelled, no_progress
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.formats import harnessr
from cacheapp.runs import upkeep
from cacheapp.runs.log import log_of
from cacheapp.stores.base import Store
from cacheapp.stores.writes import CONFLICT, EntryCopy, Receipt
from cacheapp.system.spool import Spool
from cacheapp.transfer.offers import EntryOffer, Offer, RunOffer, Skip, reply_offer
from cacheapp.transfer.selected import Selected

_FIRST_BATCH, _BATCH_BYTES = 64, 8 * MIB
_SHOWN_SKIPS = 5_000


@dataclass(slots=True)
class Imported:
    copied: int = 0
    already_there: int = 0
    skipped: Spool[Skip] = field(default_factory=lambda: Spool(Skip))
    runs: int = 0
    without_prompt: int = 0
    """How many of the copied entries left their prompt behind."""
    prompts_added: int = 0
    """How many of the entries that were there already have now gained their prompts."""
    versions: int = 0
    """Replies that were kept for the copied runs, beside the entries under their keys."""

    @property
    def done(self) -> int:
        return self.copied + self.already_there + len(self.skipped)

    def describe(self, verb: str = "Imported") -> str:
        reasons = ", ".join(f"{count:,} {why}" for why, count in Counter(skip.reason for skip in self.skipped).items())
        counts = f"{self.already_there:,} already there, {len(self.skipped):,} skipped"
        runs = f" With them, the record{'s' * (self.runs > 1)} of {counted(self.runs, 'run')}." * bool(self.runs)
        prompts = f" The prompts of {self.without_prompt:,} were left out." * bool(self.without_prompt)
        prompts += f" Added the prompts of {self.prompts_added:,} that were there." * bool(self.prompts_added)
        kept = f" Kept {counted(self.versions, 'earlier version')}, so that each run replays as its own."
        rest = f"{runs}{kept * bool(self.versions)}{prompts}"
        return f"{verb} {counted(self.copied)}; {counts}{f' ({reasons})' if reasons else ''}.{rest}"

    def first_skips(self) -> dict[str, Any]:
        """As many as a page shows, and how many there are."""
        first = [skip._asdict() for skip in islice(self.skipped, _SHOWN_SKIPS)]
        return {"first": first, "total": len(self.skipped)}

    def to_json(self, most_skips: int | None = None) -> dict[str, Any]:
        """`skipped` is an iterator, since it may be long."""
        skipped = (skip._asdict() for skip in islice(self.skipped, most_skips))
        counts = {"runs": self.runs, "without_prompt": self.without_prompt, "versions": self.versions}
        counts["prompts_added"] = self.prompts_added
        return {"copied": self.copied, "already_there": self.already_there, "skipped": skipped, **counts}


@dataclass(slots=True)
class _Batch:
    copies: dict[str, EntryCopy] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    stripped: set[str] = field(default_factory=set)
    size: int = 0


@dataclass(slots=True)
class Importer:
    """An entry that is already there is left as it is, so the same offers can be added again."""

    store: Store
    what: Selected = field(default_factory=Selected)
    keep_removed: bool = True
    dry_run: bool = False
    as_versions: bool = False
    rewrite: Callable[[Entry], Entry] = lambda entry: entry
    """What a server does to an entry that it takes. It may raise `BadInput`."""
    on_stored: Callable[[str], None] = lambda key: None
    on_prompted: Callable[[str], None] = lambda key: None
    result: Imported = field(default_factory=Imported)

    def __post_init__(self) -> None:
        self.store.require_changeable("write")
        self.what = replace(self.what, prompts=self.what.prompts and self.store.keeps_prompts())

    def add(self, offers: Iterable[Offer], progress: Progress = no_progress, total: int = 0) -> None:
        for is_run, group in groupby(offers, lambda offer: isinstance(offer, RunOffer)):
            if is_run:
                for offer in group:
                    self._add_run(cast(RunOffer, offer))
            elif not self._add_entries(cast("Iterable[EntryOffer | Skip]", group), progress, total):
                return

    def _add_entries(self, offers: Iterable[EntryOffer | Skip], progress: Progress, total: int) -> bool:
        """The next batch is inspected while the last one is on its way. Returns false if that was cancelled."""
        sent: tuple[_Batch, Future[Receipt]] | None = None
        with ThreadPoolExecutor(1) as sender:
            try:
                for batch in self._batches(offers):
                    last, sent = sent, None
                    if last:
                        self._count(*last)
                    if is_cancelled(progress, self.result.done, total):
                        return False
                    sent = batch, sender.submit(self._send, batch)
            finally:
                if sent:
                    self._count(*sent)
        return True

    def _add_run(self, offer: RunOffer) -> None:
        """Copy a record, and as versions those of its replies that did not become entries here."""
        if self.dry_run:
            self.result.runs += not offer.record.header.is_fully_copied_to(
                log_of(self.store).get(offer.record.header.id)
            )
            return
        record = upkeep.for_copy(offer.record, offer.source, self.store)
        versions = Importer(self.store, self.what, self.keep_removed, as_versions=True, rewrite=self.rewrite)
        skipped = {skip.where for skip in self.result.skipped if skip.reason != CONFLICT[0]}

        def copy_replies() -> None:
            lacking = upkeep.replies_to_copy(record, offer.source, self.store)
            versions.add(reply_offer(held, offer.frozen) for held in lacking if held.stored.path not in skipped)

        self.result.runs += upkeep.copy_record(
            record, self.store, requests=self.what.prompts, copy_replies=copy_replies
        )
        self.result.versions += versions.result.copied
        self.result.skipped.extend(versions.result.skipped)

    def _batches(self, offers: Iterable[EntryOffer | Skip]) -> Iterator[_Batch]:
        """A repeated key starts a new batch, so that the earlier one wins. They start small, to show progress soon."""
        batch, seen = _Batch(), 0
        for offer in offers:
            copy = offer if isinstance(offer, Skip) else self._checked(offer)
            is_full = seen >= min(MAX_BATCH, max(_FIRST_BATCH, self.result.done))
            if isinstance(copy, Skip):
                self.result.skipped.append(copy)
            else:
                weight = len(copy[1]) + copy[0].length
                is_full |= copy[0].key in batch.copies or batch.size + weight > _BATCH_BYTES
            if is_full:
                yield batch
                batch, seen = _Batch(), 0
            seen += 1
            if isinstance(offer, EntryOffer) and not isinstance(copy, Skip):
                key, batch.size = copy[0].key, batch.size + weight
                batch.copies[key], batch.places[key] = copy, offer.where
                entry = offer.found.entry
                if entry and (entry.has_prompt or entry.key in self.what.recorded_prompts) and not copy[0].has_prompt:
                    batch.stripped.add(key)
        yield batch

    def _checked(self, offer: EntryOffer) -> EntryCopy | Skip:
        where, found = offer
        for code, message in sorted(found.problems, key=lambda problem: list(KINDS).index(problem[0])):
            if KINDS[code].severity != NOTE:
                return Skip(where, code, secrets.mask(message))
        assert found.entry is not None, "an unusable file always has a finding"
        assert found.stored.data is not None
        try:
            entry = self.rewrite(self.what.as_sent(found.entry))
            return entry, found.stored.data if entry is found.entry else harnessr.encode(entry)
        except BadInput as error:
            return Skip(where, error.code, str(error))

    def _send(self, batch: _Batch) -> Receipt:
        if self.dry_run or not batch.copies:
            return Receipt(set(batch.copies))
        copies = list(batch.copies.values())
        return self.store.put_files(copies, keep_removed=self.keep_removed, as_versions=self.as_versions)

    def _count(self, batch: _Batch, sent: Future[Receipt]) -> None:
        receipt, result = sent.result(), self.result
        for key, where in batch.places.items():
            if key in receipt.refused:
                result.skipped.append(Skip(where, *receipt.refused[key]))
            elif key in receipt.stored:
                result.copied += 1
                result.without_prompt += key in batch.stripped
                self.on_stored(key)
            else:
                result.already_there += 1
                if key in receipt.prompted:
                    result.prompts_added += 1
                    self.on_prompted(key)
