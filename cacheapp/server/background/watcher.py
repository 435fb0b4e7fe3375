"""Runs each registered cache's due work, on as few threads as keep a slow one from delaying the rest.

It polls, because change notices do not cross network file systems. A poll costs one `stat` for each shard and no
query. A cache that has changed is refreshed at once, and the others take turns at what is left of a small budget.
"""

import logging
import threading
import time
from collections.abc import Callable

from django.db import Error, connection

from cacheapp.server import database
from cacheapp.server.background.watch import POLL_SECONDS, Announce, Watch
from cacheapp.server.models import Job, RegisteredCache

_TICK_SECONDS = 0.5
_LIST_SECONDS = 1.0
# Shares of one core: for listing the caches, for polling idle ones, and for refreshes that nothing has asked for.
_LIST_SHARE, _POLL_SHARE, _REFRESH_SHARE = 0.003, 0.008, 0.004
_HANDOVER_SECONDS = 3
_SETTINGS = ("pk", "trusted", "older_than", "unused_for", "max_size", "folder_id", "sweep_error")

logger = logging.getLogger(__name__)


class Watcher:
    """Of several nodes, the first to claim a cache watches it.

    Another takes over when its connection ends, or when it cannot read the cache.
    """

    def __init__(
        self, sweep: Callable[[RegisteredCache], bool], announce: Announce = lambda name, done, total: None
    ) -> None:
        self._sweep, self._announce = sweep, announce
        self._stop = threading.Event()
        self._watches: dict[int, Watch] = {}
        self._given_up: dict[int, float] = {}
        self._workers: list[threading.Thread] = []
        self._last_step = self._next_listing = self._next_spare_refresh = 0.0

    def start(self) -> None:
        threading.Thread(target=self._supervise, name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + 3
        for watch in list(self._watches.values()):
            watch.ended.set()
        for worker in list(self._workers):
            worker.join(max(0, deadline - time.monotonic()))

    def _supervise(self) -> None:
        failing = False
        while not self._stop.is_set():
            try:
                if time.monotonic() >= self._next_listing:
                    began = time.thread_time()
                    self._claim_caches()
                    pause = max(_LIST_SECONDS, (time.thread_time() - began) / _LIST_SHARE)
                    self._next_listing, failing = time.monotonic() + min(pause, 5), False
            except Error as error:
                if not failing:
                    logger.warning("The list of caches cannot be read: %s", error)
                failing = True
                # The claims have gone with the connection.
                while self._watches:
                    self._watches.popitem()[1].ended.set()
                database.release_connection()
            self._start_worker()
            self._stop.wait(_TICK_SECONDS)
        connection.close()

    def _claim_caches(self) -> None:
        """Take up new caches, and tell each watch what the database says of its own."""
        now, watches = time.monotonic(), self._watches
        rows = {row[0]: row for row in RegisteredCache.objects.order_by().values_list(*_SETTINGS)}
        paused = set(Job.objects.filter(cancelled=True).values_list("cache", "kind"))
        for pk, watch in list(watches.items()):
            if (watch.ended.is_set() or pk not in rows) and not watch.busy.locked():
                watches.pop(pk).ended.set()
                database.advisory_unlock(database.WATCHING, pk)
                self._given_up[pk] = now + _HANDOVER_SECONDS
        self._given_up = {pk: until for pk, until in self._given_up.items() if now < until}
        for pk in database.try_advisory_locks(
            database.WATCHING, sorted(rows.keys() - watches.keys() - self._given_up.keys())
        ):
            watches[pk] = Watch(pk, self._sweep, self._announce)
        for pk in watches.keys() & rows.keys():
            watches[pk].note_settings((rows[pk], sorted(kind for cache, kind in paused if cache == pk)))

    def _start_worker(self) -> None:
        """Start one if there is work, and none is getting on with it."""
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        now, watches = time.monotonic(), [each for each in self._watches.values() if not each.busy.locked()]
        if self._workers and now - self._last_step < _TICK_SECONDS:
            return
        if due := [each for each in watches if each.next_due <= now]:
            idle_pause = max(POLL_SECONDS, sum(each.poll_seconds for each in watches) / _POLL_SHARE)
            spare = min(watches, key=lambda each: each.last_refresh) if now >= self._next_spare_refresh else None
            self._last_step = now
            self._workers.append(
                worker := threading.Thread(target=self._work, args=(due, idle_pause, spare), daemon=True)
            )
            worker.start()

    def _work(self, due: list[Watch], idle_pause: float, spare: Watch | None) -> None:
        try:
            for watch in sorted(due, key=lambda each: each.last_refresh > 0):
                self._last_step = time.monotonic()
                if not self._stop.is_set():
                    watch.run_due(idle_pause)
            if spare and time.monotonic() - spare.last_refresh >= POLL_SECONDS:
                began = time.thread_time()
                spare.refresh()
                spare.run_due(idle_pause)
                self._next_spare_refresh = time.monotonic() + min(30, (time.thread_time() - began) / _REFRESH_SHARE)
        finally:
            connection.close()
