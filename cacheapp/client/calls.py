"""One cached call, step by step: look up, store, or take another caller's result.

`fetch` and `afetch` differ only in how they wait between these steps.
"""

import inspect
import json
from dataclasses import dataclass, replace
from typing import Any

from cacheapp.client.cautions import LegacyKeyWarning
from cacheapp.client.flights import Outcome
from cacheapp.client.session import Session
from cacheapp.core.errors import (
    AccessDenied,
    BadInput,
    CacheappError,
    CacheMiss,
    Frozen,
    NotFound,
    NotStorable,
    Unavailable,
)
from cacheapp.core.reply import Entry, Reply


@dataclass(frozen=True, slots=True)
class Mode:
    read: bool
    write: bool
    offline: bool
    keep_prompts: bool


@dataclass(slots=True)
class Call:
    session: Session
    mode: Mode
    key: str
    legacy_key: str | None = None
    expect_json: bool = False
    model: str | None = None
    prompt: Any = None

    def look_up(self) -> Reply | None:
        session = self.session
        if session.refusal:
            refusal, session.refusal = session.refusal, None
            raise refusal
        if session.store is None or not self.mode.read:
            return None
        try:
            found = session.store.lookup(self.key, self.legacy_key, expect_json=self.expect_json)
        except Unavailable as error:
            self._warn_unavailable(error)
            if self.mode.offline:
                raise CacheMiss(f"The cache is offline and cannot look up {self.key}: {error}") from error
            found = None
        session.count(found=found)
        if found is None:
            if self.mode.offline:
                raise CacheMiss(f"The cache is offline and holds no reply for {self.key}.")
            return None
        if found.legacy:
            message = f"A reply came from under the legacy key {found.key}. It is used as it is, and never rewritten."
            session.warn_once("legacy", message, LegacyKeyWarning)
        return found.reply

    def store(self, reply: Reply, *, overwrite: bool = False) -> Outcome:
        """Store the reply if it may be. Raises only for a wrong token or an unknown cache."""
        session = self.session
        if self.model and not reply.model:
            reply = replace(reply, model=self.model)
        if session.store is None or not self.mode.write:
            return Outcome(reply, held=False)
        entry = Entry(self.key, reply, prompt=self.prompt if self.mode.keep_prompts else None)
        try:
            written = session.store.put(entry, replace=overwrite or not self.mode.read, expect_json=self.expect_json)
        except CacheappError as error:
            self._explain(error)
            return Outcome(reply, held=False, refusal=error.code)
        if written.stored:
            session.count(write=True)
        return Outcome(written.entry.reply, held=True)

    def finish(self, computed: object, *, overwrite: bool = False) -> Outcome:
        """Store what the model answered. It is paid for, so no refusal may keep it from the caller."""
        reply = as_reply(computed)
        try:
            return self.store(reply, overwrite=overwrite)
        except CacheappError as error:
            self.session.refusal = error
            self._warn_unavailable(error)
            return Outcome(reply, held=False, refusal=error.code)

    def follow(self, outcome: Outcome) -> Reply:
        """Take the leader's result. Looking a stored one up counts the hit, on a server too."""
        if outcome.held:
            return self.look_up() or outcome.reply
        if self.mode.read:
            self.session.count(found=None)
        return outcome.reply

    def _explain(self, error: CacheappError) -> None:
        if isinstance(error, NotFound) or (isinstance(error, AccessDenied) and error.code != "forbidden"):
            raise error
        if isinstance(error, Frozen):
            self.session.warn_once("frozen", "The cache is frozen, so it stores nothing. Pass write=False to say so.")
        elif not isinstance(error, BadInput):
            self._warn_unavailable(error)
        elif not isinstance(error, NotStorable):
            self.session.warn_once("invalid", f"A reply was not stored. {error}")

    def _warn_unavailable(self, error: CacheappError) -> None:
        self.session.warn_once("unavailable", f"{error} Model calls go on, but their replies may not be cached.")


def as_reply(value: object) -> Reply:
    if isinstance(value, Reply):
        return replace(value, cached=False) if value.cached else value
    # None is what an SDK gives for a reply with no text, and what a function gives when it fails quietly.
    if isinstance(value, str | None):
        return Reply(value or "")
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("The call returned a coroutine. Use afetch, or wrap the async function itself.")
    try:
        return Reply(json.dumps(value, ensure_ascii=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"A cached call must return a Reply, a str or a JSON value: {error}") from None
