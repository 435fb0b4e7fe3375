"""Gathers this process's counts in memory and writes them in batches, so that a hit makes no query."""

import json
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field

from django.db import DatabaseError, connection
from django.utils import timezone

from cacheapp.core import wire
from cacheapp.core.counts import Counts
from cacheapp.core.errors import CacheappError
from cacheapp.core.lookup import CacheEvent, Outcome, describe
from cacheapp.core.wording import counted
from cacheapp.server import database
from cacheapp.server.auth import log
from cacheapp.server.auth.access import Actor
from cacheapp.server.index import indexer
from cacheapp.server.models import IndexedEntry, RegisteredCache, Token
from cacheapp.server.stats import history

FLUSH_SECONDS = 0.5
_ACTIVITY_PER_FLUSH = 30
_MOST_KEYS = 100_000
_BURST, _MOST_LEFT = 50, 20_000
_TOKEN_USE_SECONDS = 60
_LONGEST_REQUEST = 256 * 1024

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Pending:
    counts: Counts = field(default_factory=Counts)
    paid_by: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    entry_hits: Counter[str] = field(default_factory=Counter)
    written: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)
    replacers: dict[Actor, list[str]] = field(default_factory=dict)
    activity: deque[tuple[str, str, CacheEvent]] = field(default_factory=lambda: deque(maxlen=_ACTIVITY_PER_FLUSH))
    last: float = 0.0


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._pending: dict[int, _Pending] = {}
        self._left: dict[int, deque[str]] = {}
        self._tokens_used: set[str] = set()
        self._token_noted: dict[str, float] = {}
        self._flusher: threading.Thread | None = None
        self._failing = False

    def record(self, actor: Actor, cache: RegisteredCache, event: CacheEvent) -> None:
        if event.outcome is Outcome.ALREADY_STORED:
            return
        if event.outcome is Outcome.PAID:
            with self._lock:
                self._for(cache).paid_by[actor.name].count(event)
            return
        entry = event.entry
        kind, key = "legacy hit" if entry and entry.legacy else event.outcome.value, entry.key if entry else event.key
        with self._lock:
            pending = self._for(cache)
            pending.counts.count(event)
            pending.last = event.time
            pending.activity.append((kind, actor.name, event))
            if event.outcome is Outcome.HIT and len(pending.entry_hits) < _MOST_KEYS:
                pending.entry_hits[key] += 1
            elif event.wrote:
                keys = pending.replaced if event.outcome is Outcome.REPLACED else pending.written
                if len(keys) < _MOST_KEYS:
                    keys.add(key)
                    if event.outcome is Outcome.REPLACED:
                        pending.replacers.setdefault(actor, []).append(key)

    def token_used(self, actor: Actor) -> None:
        now = time.monotonic()
        if now >= self._token_noted.get(actor.digest, 0):
            with self._lock:
                self._token_noted[actor.digest] = now + _TOKEN_USE_SECONDS
                self._tokens_used.add(actor.digest)
                self._start()

    def flush(self, *, asked: bool = True) -> None:
        """Save what has gathered. Whatever shows counters or entries calls this first, so a client sees its own writes.

        Unless someone has `asked`, a burst of writes is left for the watcher to index, on another core.
        """
        try:
            # Before the lock: those who wait for that hold connections, and the pool may have no more.
            connection.ensure_connection()
            with self._flushing:
                self._save_all(asked=asked)
            self._failing = False
        except DatabaseError as error:
            if not self._failing:
                logger.warning("The counters cannot be saved (%s). They are kept in memory until they can.", error)
            self._failing = True

    def _save_all(self, *, asked: bool) -> None:
        with self._lock:
            batches, self._pending = self._pending, {}
            used, self._tokens_used = self._tokens_used, set()
        for cache_id, pending in batches.items():
            if len(pending.written) > _BURST and not asked:
                self._left.setdefault(cache_id, deque(maxlen=_MOST_LEFT)).extend(pending.written)
                pending.written = set()
        while asked and self._left:
            cache_id, keys = self._left.popitem()
            batches.setdefault(cache_id, _Pending()).written.update(keys)
        try:
            for cache_id in list(batches):
                _save(cache_id, batches[cache_id])
                del batches[cache_id]
        except DatabaseError:
            self._keep(batches)
            raise
        if used:
            Token.objects.filter(digest__in=used).update(last_used=timezone.now())

    def _for(self, cache: RegisteredCache) -> _Pending:
        pending = self._pending.get(cache.pk)
        if pending is None:
            pending = self._pending[cache.pk] = _Pending()
            self._start()
        return pending

    def _keep(self, batches: dict[int, _Pending]) -> None:
        with self._lock:
            for cache_id, newer in self._pending.items():
                older = batches.setdefault(cache_id, _Pending())
                older.counts.add(newer.counts)
                for name, paid in newer.paid_by.items():
                    older.paid_by[name].add(paid)
                older.activity += newer.activity
                older.last = newer.last
                for actor, keys in newer.replacers.items():
                    older.replacers[actor] = (older.replacers.get(actor, []) + keys)[:_MOST_KEYS]
                if len(older.entry_hits) < _MOST_KEYS:
                    older.entry_hits += newer.entry_hits
            self._pending = batches

    def _start(self) -> None:
        if self._flusher is None:
            # Not a daemon: the process waits for this thread, which then saves the last counts.
            self._flusher = threading.Thread(target=self._run, name="ledger", daemon=False)
            self._flusher.start()

    def _run(self) -> None:
        main, is_last = threading.main_thread(), False
        while not is_last:
            main.join(FLUSH_SECONDS)
            is_last = not main.is_alive()
            try:
                self.flush(asked=False)
            except Exception:
                logger.exception("A batch of counts was lost")
            database.release_connection()
        connection.close()


def _save(cache_id: int, pending: _Pending) -> None:
    cache = RegisteredCache.objects.filter(pk=cache_id).first()
    if cache is None:
        return
    _index(cache, pending.replaced | _not_indexed(cache, list(pending.written)))
    counted_keys = len(pending.entry_hits)
    with database.write_transaction():
        if not RegisteredCache.objects.filter(pk=cache_id).exists():
            return
        for name, paid in pending.paid_by.items():
            history.add_spent(cache, name, paid.spent, time.time())
        for actor, keys in pending.replacers.items():
            log.record(actor, "replaced", cache, keys[0] if len(keys) == 1 else counted(len(keys)))
        # Another process may have cleared the cache since these were counted.
        if RegisteredCache.objects.filter(pk=cache_id, cleared_at__lt=pending.last).exists():
            history.add(cache, pending.counts, pending.last)
            counted_keys = history.add_entry_hits(cache, pending.entry_hits, pending.last)
            history.add_activity(cache, (_activity(cache, *each) for each in pending.activity))
    # A hit can come before the indexer, and needs a row to be counted on.
    if counted_keys < len(pending.entry_hits) and (late := _not_indexed(cache, list(pending.entry_hits))):
        with suppress(DatabaseError):
            _index(cache, late)
            history.add_entry_hits(cache, {key: pending.entry_hits[key] for key in late}, pending.last)


def _index(cache: RegisteredCache, keys: set[str]) -> None:
    try:
        indexer.refresh(cache, keys)
    except (CacheappError, OSError):
        logger.debug("Left to the watcher", exc_info=True)


def _activity(
    cache: RegisteredCache, kind: str, actor: str, event: CacheEvent
) -> tuple[float, str, str, str, str, str]:
    request = None
    with suppress(CacheappError):
        request = event.request() if event.request and not cache.store.tombstones().bars_request(event.key) else None
    kept = json.dumps(wire.request_to_json(request)) if request and len(request.body) <= _LONGEST_REQUEST else ""
    key, detail = event.entry.key if event.entry else event.key, describe(event.reason) if event.reason else ""
    return event.time, kind, key, actor, detail, kept


def _not_indexed(cache: RegisteredCache, keys: list[str]) -> set[str]:
    """The keys that have a file and no row."""
    missing = set(keys)
    for batch in indexer.batched(keys):
        missing.difference_update(IndexedEntry.objects.filter(cache=cache, key__in=batch).values_list("key", flat=True))
    return set(cache.store.reader().held(list(missing))) if missing else missing


ledger = Ledger()
