"""The one look-up and the one write that the client, REST and the proxy share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cacheapp.core.errors import BadInput, CacheappError, Unavailable
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry, Reply
from cacheapp.stores.base import Store


@dataclass(slots=True)
class CountedStore:
    """A store whose look-ups and writes each end in one event, which is given to `record` and returned.

    A store that fails gives a miss, or a reply that is not stored, with the error on the event.
    """

    store: Store
    record: Callable[[CacheEvent], None]
    keep_prompts: bool = False
    writer: str | None = None
    as_seen: bool = False
    """Whether the caller is a run, which takes what runs kept as seen."""

    def look_up(self, key: str, legacy_key: str | None = None, *, expect_json: bool = False) -> CacheEvent:
        self.record(event := self.peek(key, legacy_key, expect_json=expect_json))
        return event

    def peek(self, key: str, legacy_key: str | None = None, *, expect_json: bool = False) -> CacheEvent:
        """Look up, and leave it to the caller to record the event or not."""
        damage: list[str] = []
        try:
            found = self.store.lookup(
                key, legacy_key, expect_json=expect_json, as_seen=self.as_seen, on_damage=damage.append
            )
        except Unavailable as error:
            return CacheEvent(key, Outcome.MISS, error.code, time.time(), error=error)
        if found:
            return CacheEvent(key, Outcome.HIT, None, time.time(), found)
        return CacheEvent(key, Outcome.MISS, "damaged" if damage else None, time.time())

    def put(self, entry: Entry, *, overwrite: bool = False, expect_json: bool = False) -> CacheEvent:
        put = partial(self.store.put, replace=overwrite, expect_json=expect_json, as_seen=self.as_seen)
        bare, reason = replace(entry.without_prompt(), stored_by=self.writer), None
        try:
            try:
                written = put(replace(entry, stored_by=self.writer) if self.keep_prompts else bare)
            except BadInput as error:
                if error.code != "too-large" or not (self.keep_prompts and entry.request):
                    raise
                written, reason = put(bare), "request-too-large"
        except CacheappError as error:
            return self.decline(entry.key, error.code, error)
        outcome = Outcome.REPLACED if written.replaced else Outcome.STORED if written.stored else Outcome.ALREADY_STORED
        self.record(event := CacheEvent(entry.key, outcome, reason, time.time(), written.entry))
        return event

    def decline(self, key: str, reason: str, error: CacheappError | None = None) -> CacheEvent:
        """Record that a reply was not stored, and why."""
        self.record(event := CacheEvent(key, Outcome.NOT_STORED, reason, time.time(), error=error))
        return event

    def count_payment(self, key: str, reply: Reply, host: str | None = None) -> None:
        self.record(CacheEvent(key, Outcome.PAID, None, time.time(), Entry(key, reply), host=host))

    def miss(self, key: str) -> None:
        """Record a miss that needs no look-up, as for a caller who shared a call whose reply was not stored."""
        self.record(CacheEvent(key, Outcome.MISS, None, time.time()))
