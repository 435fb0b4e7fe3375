"""What an export or a push holds: some of a cache's entries, and the records of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import Blanker
from cacheapp.providers.credentials import with_blanked_prompt
from cacheapp.runs.record import RunRecord
from cacheapp.runs.replies import RunReplies, require_replies
from cacheapp.stores.base import Store


@dataclass(slots=True)
class Selected:
    """`keys` are sorted, and None stands for the whole cache. Without `prompts`, no request or prompt goes along."""

    keys: Sequence[str] | None = None
    prompts: bool = True
    run: RunReplies | None = None
    recordings: Sequence[RunRecord] = ()
    """The harnessr recordings that are attached to the cache."""
    recorded_prompts: dict[str, Any] = field(default_factory=dict)
    """By key, the prompts that only those recordings hold."""

    blanker: Blanker | None = field(default_factory=Blanker)
    """Blanks what secrets the prompts still hold. None where files must go byte for byte."""
    allows_secrets: bool = False
    """Whether an export takes the replies that seem to hold a secret."""

    @classmethod
    def of_run(cls, store: Store, record: RunRecord, *, prompts: bool = True) -> Self:
        """Exactly what a run got. Raises `BadInput` if it is still going, or if the cache lacks some of that."""
        if record.header.state == "running" and record.header.source != "proxy":
            raise BadInput(f"The run {record.header.label} is still going. Try again when it has ended.", "changed")
        if not record.require_whole().answered:
            raise BadInput(f"The run {record.header.label} used no entry, so there is nothing to take.")
        return cls(record.used_keys(), prompts, require_replies(store, record))

    def as_sent(self, entry: Entry) -> Entry:
        """The entry as it goes along: the same object if nothing about it changes."""
        if not self.prompts and entry.has_prompt:
            return entry.without_prompt()
        if self.prompts and not entry.has_prompt and (prompt := self.recorded_prompts.get(entry.key)) is not None:
            entry = replace(entry, prompt=prompt)
        return with_blanked_prompt(entry, self.blanker) if self.blanker and entry.has_prompt else entry
