"""One cached call of a function: look up, or else compute and store, on a thread or in an event loop."""

import inspect
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from cacheapp.client.session import Session
from cacheapp.client.single_flight import SharedReply
from cacheapp.core import storing, wire
from cacheapp.core.errors import BadInput, CacheMiss
from cacheapp.core.reply import Entry, KeptRequest, Reply
from cacheapp.core.request import Request
from cacheapp.core.secrets import Blanker
from cacheapp.providers import requests

if TYPE_CHECKING:
    from cacheapp.runs.record import RunCall


@dataclass(slots=True)
class Call:
    """The steps of one call. `fetch` and `afetch` differ only in how they wait between them."""

    session: Session
    key: str
    legacy_key: str | None = None
    expect_json: bool = False
    model: str | None = None
    prompt: Any = None
    request: Request | None = None
    draw: int = 0
    started: float = field(init=False)

    def __post_init__(self) -> None:
        self.started = run.now() if (run := self.session.run) else time.time()

    def look_up(self) -> Reply | None:
        session = self.session
        session.raise_deferred()
        if session.store is None or not session.mode.read:
            return None
        store = session.counted_store()
        event = store.peek(self.key, self.legacy_key, expect_json=self.expect_json and not session.run)
        store.record(event._replace(host=requests.address_of(self.request.base_url)) if self.request else event)
        if event.entry:
            self.tell_run("hit", entry=event.entry)
            return event.entry.reply
        if session.mode.offline:
            self.tell_run("miss", "offline")
            why = f"cannot look up {self.key}: {event.error}" if event.error else f"holds no reply for {self.key}."
            told = "" if event.error else session.explain(self._run_call("miss", None, self.started, self._kept()))
            raise CacheMiss(f"The cache is offline and {why}{f' Why: {told}' if told else ''}") from event.error
        return None

    def store(self, computed: object, *, overwrite: bool = False, defer: bool = True) -> SharedReply:
        """Store what the model answered, if that may be."""
        session, reply = self.session, _as_reply(computed)
        if self.model and not reply.model:
            reply = replace(reply, model=self.model)
        if session.store is None or not session.mode.write:
            self.tell_run("miss", "no-store", reply=reply)
            return SharedReply(reply, held=False, reason="no-store")
        as_seen = session.run is not None and not storing.is_storable(reply, expect_json=self.expect_json)
        kept = self._kept() if session.keeps_prompts else None
        blanker = Blanker()
        prompt = blanker.json(self.prompt) if session.keeps_prompts else None
        secret = blanker.repeated_in(reply.text) if isinstance(reply.text, str) else None
        entry = Entry(self.key, reply, prompt=prompt, request=kept, as_seen=as_seen, secret=secret)
        options = {"overwrite": overwrite or not session.mode.read, "expect_json": self.expect_json and not session.run}
        store = session.counted_store(defer=defer)
        try:
            entry = wire.checked(entry)
            if entry.reply.usage.total is not None:
                store.count_payment(
                    self.key, entry.reply, requests.address_of(self.request.base_url) if self.request else None
                )
        except BadInput as error:
            event = store.decline(self.key, error.code, error)
        else:
            event = store.put(entry, **options)
        self.tell_run("miss", None if event.entry else event.reason, reply=reply, entry=event.entry)
        return SharedReply(event.entry.reply, held=True) if event.entry else SharedReply(reply, False, event.reason)

    def tell_run(
        self, outcome: str, reason: str | None = None, *, reply: Reply | None = None, entry: Entry | None = None
    ) -> None:
        """Note how the call ended, if a run is under way."""
        if run := self.session.run:
            began = self.started if self.started > run.header.started else run.now()
            call = self._run_call(outcome, reason, began, None)
            run.add(replace(call, key=entry.key if entry else self.key), reply, entry, self._kept)

    def _run_call(self, outcome: str, reason: str | None, began: float, kept: KeptRequest | None) -> "RunCall":
        from cacheapp.runs.record import RunCall

        host = requests.address_of(self.request.base_url) if self.request else None
        return RunCall(round(began, 6), self.key, self.draw, outcome, reason, host=host, model=self.model, request=kept)

    def _kept(self) -> KeptRequest | None:
        return requests.keep(self.request, round(time.time() - self.started, 4)) if self.request else None

    def follow(self, outcome: SharedReply) -> Reply:
        """Take the leader's result. Looking a stored one up counts the hit, on a server too."""
        if outcome.held:
            return self.look_up() or outcome.reply
        if self.session.mode.read:
            self.session.counted_store().miss(self.key)
        self.tell_run("miss", outcome.reason)
        return outcome.reply

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Note in the run a call whose function raises, as a provider's error is noted."""
        try:
            yield
        except Exception:
            self.tell_run("miss", "failed")
            raise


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
        if found := call.look_up():
            outcome = SharedReply(found, held=True)
        else:
            with call.computing():
                outcome = call.store(compute())
        flight.result = outcome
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
            with call.computing():
                outcome = await _compute_and_store(call, compute)
        flight.result = outcome
    return outcome.reply


async def _compute_and_store(call: Call, compute: Callable[[], object]) -> SharedReply:
    import asyncio

    is_async = inspect.iscoroutinefunction(compute)
    made: Any = compute() if is_async else await asyncio.wrap_future(_compute_on_thread(call, compute))
    if inspect.isawaitable(made):
        # The reply is paid for, so it is stored even if this task is cancelled now.
        return await asyncio.shield(asyncio.to_thread(call.store, await made))
    return cast(SharedReply, made)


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
