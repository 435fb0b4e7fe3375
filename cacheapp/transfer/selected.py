"""What an export or a push holds: some of a cache's entries, and the records of its runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.runs.log import log_of
from cacheapp.runs.record import RunRecord
from cacheapp.stores.base import Store

# A record's times are rounded.
_CLOCK_SECONDS = 0.001


@dataclass(slots=True)
class Selected:
    """`keys` are sorted, and None stands for all. Without `prompts`, no request or prompt goes along."""

    keys: Sequence[str] | None = None
    records: Iterable[RunRecord] = ()
    prompts: bool = True
    new_keys: dict[str, str] = field(default_factory=dict)
    """The keys under which some entries must go, because without their requests a rerun could not find them."""
    recorded_prompts: dict[str, Any] = field(default_factory=dict)
    run: RunRecord | None = None
    gap: str | None = None
    """Says which records of runs are left out."""

    @classmethod
    def of_cache(cls, store: Store, *, prompts: bool = True) -> Self:
        log = log_of(store)
        return cls(None, _all_records(store, prompts), prompts, gap=log.why_incomplete() if log else None)

    @classmethod
    def of_run(cls, store: Store, record: RunRecord, *, prompts: bool = True) -> Self:
        """Exactly what a run used. Raises `BadInput` if some of that has gone, or has been replaced since."""
        used = {call.key: call for call in record.require_whole().calls if call.has_entry and call.key}
        if not used:
            raise BadInput(f"The run {record.header.id} used no entry, so there is nothing to take.")
        if store.can.list and record.header.source != "recording":
            _require_unchanged(store, record, {key: call.time + call.seconds for key, call in used.items()})
        new_keys = {} if prompts else {key: call.own_key for key, call in used.items() if call.own_key}
        calls = [
            replace(call, key=call.own_key, own_key=None) if call.own_key and not prompts else call
            for call in record.calls
        ]
        return cls(sorted(used), [replace(record, calls=calls)], prompts, new_keys, run=record)

    def as_sent(self, entry: Entry) -> Entry:
        """The entry as it goes along: the same object if nothing about it changes."""
        if self.prompts or not entry.has_prompt:
            return entry
        return replace(entry.without_prompt(), key=self.new_keys.get(entry.key, entry.key))


def _all_records(store: Store, requests: bool) -> Iterator[RunRecord]:
    if log := log_of(store):
        yield from (log.read(header, requests=requests) for header in log.headers())


def _require_unchanged(store: Store, record: RunRecord, ended: dict[str, float]) -> None:
    gone = replaced = 0
    for key, moment in ended.items():
        entry = store.find(key) or (store.fallback.find(key) if store.fallback else None)
        gone += entry is None
        replaced += entry is not None and (entry.created or 0) > moment + _CLOCK_SECONDS
    if gone or replaced:
        changes = [f"{counted(count)} {words}" for count, words in ((gone, "removed"), (replaced, "replaced")) if count]
        raise BadInput(
            f"The cache no longer holds what the run {record.header.id} used: {' and '.join(changes)} since. "
            "Restore them from the trash, or run the program again.",
            "changed",
        )
