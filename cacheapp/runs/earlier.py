"""Finds the entries that earlier runs stored without the flags that this run has."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from cacheapp.core.errors import Unavailable
from cacheapp.core.reply import KeptRequest
from cacheapp.runs.volatile import KeyRules
from cacheapp.stores.base import Store


class _Stored(NamedTuple):
    is_teams: bool
    """These come last, so that what the team gains later shifts no draw of a rerun."""
    started: float
    draw: int
    key: str


class EarlierEntries:
    """Reads every kept request once, at the first miss, and groups them as this run's rules do."""

    def __init__(self, store: Store, rules: KeyRules) -> None:
        self._store, self._rules = store, rules
        self._lock = threading.Lock()
        self._found: dict[str, list[_Stored]] | None = None
        self._slots: dict[str, dict[int, str]] = {}

    def key_for(self, request: KeptRequest, draw: int, own_key: Callable[[int], str]) -> str | None:
        """The entry for a draw. Those under other keys fill, oldest first, the draws that have no `own_key` stored."""
        with self._lock:
            if self._found is None:
                self._found = self._read()
            identity = self._identity(request)
            if identity not in self._slots:
                self._slots[identity] = _slots(self._found.pop(identity, []), own_key)
            return self._slots[identity].get(draw)

    def _read(self) -> dict[str, list[_Stored]]:
        found: dict[str, list[_Stored]] = defaultdict(list)
        seen: set[str] = set()

        def read(store: Store, *, is_teams: bool) -> None:
            for entry in store.entries(skip=seen.__contains__):
                if (request := entry.request) and entry.reply.raw:
                    started = (entry.created or 0) - (request.seconds or 0)
                    found[self._identity(request)].append(_Stored(is_teams, started, request.draw, entry.key))
                    seen.add(entry.key)

        for store in filter(None, (self._store, self._store.fallback)):
            read(store, is_teams=False)
        if self._store.team:
            # The look-up before this has warned of a team's cache that is down.
            with suppress(Unavailable):
                read(self._store.team, is_teams=True)
        return found

    def _identity(self, request: KeptRequest) -> str:
        return self._rules.apply_to_kept(request).key(0)


def _slots(group: list[_Stored], own_key: Callable[[int], str]) -> dict[int, str]:
    own = {draw: own_key(draw) for draw in {each.draw for each in group}}
    taken = {each.draw for each in group if own[each.draw] == each.key}
    others = (each.key for each in sorted(group) if own[each.draw] != each.key)
    return dict(zip((draw for draw in count() if draw not in taken), others, strict=False))
