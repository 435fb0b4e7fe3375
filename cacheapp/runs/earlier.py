"""Finds the entries whose kept requests are the same as a call's under a run's rules."""

import threading
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from cacheapp.core.errors import Unavailable
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import KeptRequest
from cacheapp.runs.volatile import KeyRules
from cacheapp.stores.base import Store
from cacheapp.system import os_errors
from cacheapp.system.home import MemoFile


class Stored(NamedTuple):
    is_teams: bool
    """These come last, so that what the team gains later shifts no draw of a rerun."""
    started: float
    draw: int
    key: str


class EarlierEntries:
    """Reads every kept request once, when it is first asked. What is read of a cache elsewhere is remembered."""

    def __init__(self, store: Store, rules: KeyRules) -> None:
        self._store, self._rules = store, rules
        self._lock = threading.Lock()
        self._found: dict[str, list[Stored]] | None = None

    def like(self, request: KeptRequest) -> list[Stored]:
        """Oldest first."""
        with self._lock:
            if self._found is None:
                found: dict[str, list[Stored]] = defaultdict(list)
                for store in filter(None, (self._store, self._store.fallback)):
                    self._read(store, found, is_teams=False)
                # The look-up before this has warned of a team's cache that is down.
                with suppress(Unavailable):
                    if self._store.team:
                        self._read(self._store.team, found, is_teams=True)
                self._found = found
            return sorted(self._found.get(self._identity(request), ()))

    def _read(self, store: Store, found: dict[str, list[Stored]], *, is_teams: bool) -> None:
        is_near = not is_teams and (store.medium.is_on_disk if store.medium else not store.rest)
        memo = None if is_near else MemoFile("rules", [store.location, self._rules.flags.rules])
        known, rows = memo.read() if memo else Node(None), {}
        with os_errors.translated(f"read {store.location}"), store.reader() as reader:
            stamps = {key: stamp for _, shard in reader.stamps_by_shard() for key, stamp in shard.items()}
            for key, stamp in stamps.items():
                if stamp is not None and isinstance(row := known[key].value, list) and row[:1] == [stamp]:
                    rows[key] = row
            for record in reader.read_all(sorted(stamps.keys() - rows.keys())):
                rows[record.key] = [stamps[record.key]]
                entry = store.format.entry_or_none(record)
                if entry and (request := entry.request) and entry.reply.raw:
                    started = (entry.created or 0) - (request.seconds or 0)
                    rows[record.key] += [self._identity(request), started, request.draw]
        if memo and rows != known.value:
            memo.write(rows)
        for key, (_, *facts) in rows.items():
            if facts:
                found[facts[0]].append(Stored(is_teams, facts[1], facts[2], key))

    def _identity(self, request: KeptRequest) -> str:
        return self._rules.apply_to_kept(request).key(0, request.context)[:24]
