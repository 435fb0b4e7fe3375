"""Spares each hit its queries, and keeps hits going while the database is down."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from django.db import connection

from cacheapp.system.event_loop import refuse_to_wait

T = TypeVar("T")

_RENEW_SECONDS, _FRESH_SECONDS, _PATIENCE_SECONDS = 0.8, 1.0, 1.0
OUTAGE_SECONDS = 600


class QueryMemo(Generic[T]):
    """Recalls an answer for a second, or for ten minutes while the database does not answer.

    Only what was found is kept: something new works at once, and a stranger cannot fill memory.
    """

    def __init__(self, load: Callable[[str], T | None]) -> None:
        self._load = load
        self._found: dict[str, tuple[T, float]] = {}
        self._asking: dict[str, tuple[Future[T | None], float]] = {}

    def get(self, name: str) -> T | None:
        held = self._found.get(name)
        age = time.monotonic() - held[1] if held else math.inf
        if held and age < _RENEW_SECONDS:
            return held[0]
        if held is None or age > OUTAGE_SECONDS:
            refuse_to_wait()
            return self._ask(name)
        answer, began = self._renewal(name)
        patience = began + _PATIENCE_SECONDS - time.monotonic()
        if age > _FRESH_SECONDS and patience > 0 and not answer.done():
            refuse_to_wait()
            wait([answer], patience)
        return answer.result() if answer.done() and not answer.exception() else held[0]

    def forget(self) -> None:
        self._found, self._asking = {}, {}

    def _renewal(self, name: str) -> tuple[Future[T | None], float]:
        """One thread asks for all who want to know. Until it has had an answer, nobody waits for it a second time."""
        now, last = time.monotonic(), self._asking.get(name)
        if last and (not last[0].done() or (last[0].exception() and now - last[1] < 2 * _PATIENCE_SECONDS)):
            return last
        answer: Future[T | None] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._ask(name))
            except Exception as error:
                answer.set_exception(error)

        self._asking[name] = asking = answer, now - _PATIENCE_SECONDS if last and last[0].exception() else now
        threading.Thread(target=ask, daemon=True).start()
        return asking

    def _ask(self, name: str) -> T | None:
        found, now, was_connected = self._found, time.monotonic(), connection.connection is not None
        try:
            value = self._load(name)
        finally:
            # Any thread may get here, outside a request that Django would tidy up after.
            if not was_connected:
                connection.close()
        if value is None:
            found.pop(name, None)
        else:
            found[name] = value, now
        return value
