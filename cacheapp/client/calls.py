"""One cached call of a function: look up, or else compute and store, on a thread or in an event loop."""

import inspect
import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any

from cacheapp.client.session import Session
from cacheapp.client.single_flight import SharedReply
from cacheapp.core.errors import CacheMiss
from cacheapp.core.reply import Entry, Reply


@dataclass(slots=True)
class Call:
    """The steps of one call. `fetch` and `afetch` differ only in how they wait between them."""

    session: Session
    key: str
    legacy_key: str | None = None
    expect_json: bool = False
    model: str | None = None
    prompt: Any = None

    def look_up(self) -> Reply | None:
        session = self.session
        session.raise_deferred()
        if session.store is None or not session.mode.read:
            return None
        event = session.counted().look_up(self.key, self.legacy_key, expect_json=self.expect_json)
        if event.entry is None and session.mode.offline:
            why = f"cannot look up {self.key}: {event.error}" if event.error else f"holds no reply for {self.key}."
            raise CacheMiss(f"The cache is offline and {why}") from event.error
        return event.entry.reply if event.entry else None

    def store(self, computed: object, *, overwrite: bool = False, defer: bool = True) -> SharedReply:
        """Store what the model answered, if that may be."""
        session, reply = self.session, _as_reply(computed)
        if self.model and not reply.model:
            reply = replace(reply, model=self.model)
        if session.store is None or not session.mode.write:
            return SharedReply(reply, held=False)
        entry, overwrite = Entry(self.key, reply, prompt=self.prompt), overwrite or not session.mode.read
        held = session.counted(defer=defer).put(entry, overwrite=overwrite, expect_json=self.expect_json).entry
        return SharedReply(held.reply, held=True) if held else SharedReply(reply, held=False)

    def follow(self, outcome: SharedReply) -> Reply:
        """Take the leader's result. Looking a stored one up counts the hit, on a server too."""
        if outcome.held:
            return self.look_up() or outcome.reply
        if self.session.mode.read:
            self.session.counted().miss(self.key)
        return outcome.reply


def _as_reply(value: object) -> Reply:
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


def fetch(call: Call, compute: Callable[[], object]) -> Reply:
    while isinstance(flight := call.session.flights.join(_identity(call), blocking=True), Future):
        if outcome := flight.result():
            return call.follow(outcome)
    with flight:
        found = call.look_up()
        flight.result = outcome = SharedReply(found, held=True) if found else call.store(compute())
    return outcome.reply


async def afetch(call: Call, compute: Callable[[], object]) -> Reply:
    import asyncio  # Slow to import, and already loaded by any program that gets here.

    while isinstance(flight := call.session.flights.join(_identity(call), blocking=False), Future):
        if outcome := await asyncio.wrap_future(flight):
            return await asyncio.to_thread(call.follow, outcome)
    with flight:
        if found := await asyncio.to_thread(call.look_up):
            outcome = SharedReply(found, held=True)
        else:
            made = (
                compute()
                if inspect.iscoroutinefunction(compute)
                else await asyncio.wrap_future(_compute_on_thread(call, compute))
            )
            if inspect.isawaitable(made):
                # The reply is paid for, so it is stored even if this task is cancelled now.
                made = await asyncio.shield(asyncio.to_thread(call.store, await made))
            outcome = made
        flight.result = outcome
    return outcome.reply


def _identity(call: Call) -> object:
    """What calls must have in common to share a result. In a cache that is switched off, none do."""
    return object() if call.session.store is None else (call.key, call.legacy_key, call.expect_json)


def _compute_on_thread(call: Call, compute: Callable[[], object]) -> Future[Any]:
    """Run `compute` on a thread of its own: the loop's pool is small, and slow calls would hold up look-ups.

    The thread also stores the reply, since it runs on when its task is cancelled.
    """

    def run() -> object:
        made = compute()
        return made if inspect.isawaitable(made) else call.store(made)

    thread = ThreadPoolExecutor(1)
    future = thread.submit(copy_context().run, run)
    thread.shutdown(wait=False)
    return future
