"""Runs a call's steps, on a thread or in an event loop."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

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
            computed = compute() if inspect.iscoroutinefunction(compute) else await asyncio.wrap_future(_aside(compute))
            if inspect.isawaitable(computed):
                computed = await computed
            # The reply is paid for, so it is stored even if this task is cancelled now.
            outcome = await asyncio.shield(asyncio.to_thread(call.finish, computed))
        flight.result = outcome
    return outcome.reply


def _identity(call: Call) -> object:
    """A cache that is switched off shares nothing."""
    return object() if call.session.store is None else (call.key, call.legacy_key, call.expect_json)


def _aside(compute: Callable[[], object]) -> Future[object]:
    """On a thread of its own: the loop's pool is small, and slow model calls would hold up look-ups."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(copy_context().run, compute)
    thread.shutdown(wait=False)
    return future
