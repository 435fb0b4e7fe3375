"""What an export or a push holds: some of a cache's entries, and the records of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry
from cacheapp.runs.record import RunCall, RunRecord
from cacheapp.runs.replies import RunReplies, require_replies
from cacheapp.stores.base import Store


@dataclass(slots=True)
class Selected:
    """`keys` are sorted, and None stands for the whole cache. Without `prompts`, no request or prompt goes along."""

    keys: Sequence[str] | None = None
    prompts: bool = True
    run: RunReplies | None = None
    new_keys: dict[str, str] = field(default_factory=dict)
    """The keys under which some entries must go, because without their requests a rerun could not find them."""
    recordings: Sequence[RunRecord] = ()
    """The harnessr recordings that are attached to the cache."""
    recorded_prompts: dict[str, Any] = field(default_factory=dict)
    """By key, the prompts that only those recordings hold."""

    @classmethod
    def of_run(cls, store: Store, record: RunRecord, *, prompts: bool = True) -> Self:
        """Exactly what a run got. Raises `BadInput` if it is still going, or if the cache lacks some of that."""
        if record.header.state == "running" and record.header.source != "proxy":
            raise BadInput(f"The run {record.header.label} is still going. Try again when it has ended.", "changed")
        if not record.require_whole().answered:
            raise BadInput(f"The run {record.header.label} used no entry, so there is nothing to take.")
        run = require_replies(store, record)
        new_keys = {} if prompts else {call.key: call.own_key for call in run.calls if call.own_key}
        return cls(record.used_keys(), prompts, run, new_keys)

    def as_sent(self, entry: Entry) -> Entry:
        """The entry as it goes along: the same object if nothing about it changes."""
        if not self.prompts and (entry.has_prompt or entry.key in self.new_keys):
            return replace(entry.without_prompt(), key=self.new_keys.get(entry.key, entry.key))
        if self.prompts and not entry.has_prompt and (prompt := self.recorded_prompts.get(entry.key)) is not None:
            return replace(entry, prompt=prompt)
        return entry

    def record_as_sent(self, record: RunRecord) -> RunRecord:
        """The record, with its calls under the keys that their entries are sent under."""
        return replace(record, calls=list(map(self._call_as_sent, record.calls))) if self.new_keys else record

    def _call_as_sent(self, call: RunCall) -> RunCall:
        if not (call.has_entry and call.key in self.new_keys):
            return call
        key = self.new_keys[call.key]
        return replace(call, key=key, own_key=None if call.asked_key == key else call.asked_key)
