"""Runs a call's steps, on a thread or in an event loop."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from cacheapp.client.calls import Call
from cacheapp.client.flights import Outcome
from cacheapp.core.reply import Reply


def fetch(call: Call, compute: Callable[[], object]) -> Reply:
    while isinstance(flight := call.session.flights.join(_identity(call), blocking=True), Future):
        if outcome := flight.result():
            return call.follow(outcome)
    with flight:
        found = call.look_up()
        flight.result = outcome = Outcome(found, held=True) if found else call.finish(compute())
    return outcome.reply


async def afetch(call: Call, compute: Callable[[], object]) -> Reply:
    import asyncio  # Slow to import, and already loaded by any program that gets here.

    while isinstance(flight := call.session.flights.join(_identity(call), blocking=False), Future):
        if outcome := await asyncio.wrap_future(flight):
            return await asyncio.to_thread(call.follow, outcome)
    with flight:
        if found := await asyncio.to_thread(call.look_up):
            outcome = Outcome(found, held=True)
        else:
            made = (
                compute() if inspect.iscoroutinefunction(compute) else await asyncio.wrap_future(_aside(call, compute))
            )
            if inspect.isawaitable(made):
                # The reply is paid for, so it is stored even if this task is cancelled now.
                made = await asyncio.shield(asyncio.to_thread(call.finish, await made))
            outcome = made
        flight.result = outcome
    return outcome.reply


def _identity(call: Call) -> object:
    """A cache that is switched off shares nothing."""
    return object() if call.session.store is None else (call.key, call.legacy_key, call.expect_json)


def _aside(call: Call, compute: Callable[[], object]) -> Future[Any]:
    """On a thread of its own: the loop's pool is small, and slow model calls would hold up look-ups.

    The thread also stores the reply, since it runs on when its task is cancelled.
    """

    def run() -> object:
        made = compute()
        return made if inspect.isawaitable(made) else call.finish(made)

    thread = ThreadPoolExecutor(1)
    future = thread.submit(copy_context().run, run)
    thread.shutdown(wait=False)
    return future
