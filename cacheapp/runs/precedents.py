"""What the records of earlier runs say about a run's calls: which draw each caller got, and which entries answered.

Each kind of record is read when it is first needed, and most runs need none.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from cacheapp.core.errors import CacheappError
from cacheapp.runs.log import log_of
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.record import MISS, RunCall, RunHeader, RunRecord
from cacheapp.runs.replicates import replicate_in
from cacheapp.stores.base import Store

T = TypeVar("T")
_MOST_RUNS, _MOST_TEAM_RUNS, _MOST_CALLS = 200, 5, 300_000


class Unscoped(NamedTuple):
    """An entry that a run used before keys had scopes."""

    key: str
    replicate: str
    """That of the first such run whose command had one."""
    commands: set[tuple[str, ...]]


class Precedents:
    """Threads may share it."""

    def __init__(self, store: Store, header: RunHeader, only: RunRecord | None = None) -> None:
        """With `only`, as in a replay, no other record counts."""
        self._store, self._header, self._only = store, header, only
        self._lock, self._known = threading.RLock(), dict[str, Any]()

    def of_caller(self, group: str, caller: str | None) -> Sequence[RunCall]:
        """The calls of this group that a caller made, in the latest run that repeated the group."""

        def read() -> dict[str, dict[str | None, list[RunCall]]]:
            found: dict[str, dict[str | None, list[RunCall]]] = {}
            for record in self._records(
                lambda each: each.key_version > 1 and bool(each.totals.repeats or each.flags.continues)
            ):
                own: dict[str, dict[str | None, list[RunCall]]] = defaultdict(lambda: defaultdict(list))
                for call in record.answered:
                    own[call.group][call.caller].append(call)
                found = own | found
            return found

        return self._once("callers", read).get(group, {}).get(caller, ()) if caller else ()

    def of_group(self, group: str) -> Sequence[RunCall]:
        """The calls whose entries may answer one of this group under the run's rules, the latest run's first."""
        rules = set(self._header.flags.without_secrets().rules)

        def counts(header: RunHeader) -> bool:
            theirs = set(header.flags.rules)
            return theirs <= rules and bool(theirs or header.totals.borrowed or header.ended is None)

        def read() -> dict[str, list[RunCall]]:
            found, seen = defaultdict[str, list[RunCall]](list), set()
            for record in self._records(counts):
                for call in record.answered:
                    if (mark := (call.group, call.key, call.asked_key, call.caller)) not in seen:
                        seen.add(mark)
                        found[call.group].append(call)
            return found

        return self._once("groups", read).get(group, ())

    def unscoped(self, group: str) -> list[Unscoped]:
        """The entries of a group that runs used before keys had scopes, in the order of their draws."""

        def read() -> dict[str, dict[str, tuple[int, Unscoped]]]:
            found: dict[str, dict[str, tuple[int, Unscoped]]] = defaultdict(dict)
            rules = set(self._header.flags.without_secrets().rules)
            for record in reversed(list(self._records(lambda each: each.key_version == 1))):
                command, replicate = tuple(record.header.command), replicate_in(record.header.command).name
                for call in record.answered if set(record.header.flags.rules) <= rules else ():
                    _, known = found[call.group].get(call.key, (0, Unscoped(call.key, "", set())))
                    known.commands.add(command)
                    found[call.group][call.key] = call.draw, known._replace(replicate=known.replicate or replicate)
            return found

        return [
            entry for _, entry in sorted(self._once("unscoped", read).get(group, {}).values(), key=lambda each: each[0])
        ]

    def has_unscoped(self) -> bool:
        return self._once("any unscoped", lambda: any(header.key_version == 1 for _, header in self._headers()))

    def is_borrowed(self, key: str) -> bool:
        """Whether an entry from before keys had scopes now stands for a call that has one."""

        def read() -> set[str]:
            records = self._records(lambda each: each.key_version > 1 and bool(each.totals.borrowed))
            return {call.key for record in records for call in record.answered if call.own_key}

        return key in self._once("borrowed", read)

    def weights(self, server_and_model: str, spelt: Callable[[str], str]) -> tuple[str, RunHeader] | None:
        """What a server last said that it serves, and to which run. `spelt` applies this run's aliases to a name."""
        for _, header in self._headers():
            if weights := header.weights.get(server_and_model):
                return weights, header
            if found := {each for name, each in header.weights.items() if spelt(name) == spelt(server_and_model)}:
                return (found.pop(), header) if len(found) == 1 else None
        return None

    def hosts(self) -> set[str]:
        """Those that the latest runs sent model calls to."""
        return {host for _, header in self._headers() for host in header.hosts}

    def latest(self, count: int) -> list[RunHeader]:
        return [header for _, header in self._headers()[:count]]

    def provider_mixed_them(self, model: str | None, served: set[str]) -> bool:
        """Whether one run was given all these models for that name by the provider itself."""
        for record in self._records(lambda header: header.totals.misses >= len(served)):
            if served <= {
                call.served_model or model for call in record.calls if call.model == model and call.outcome == MISS
            }:
                return True
        return False

    def _headers(self) -> list[tuple[RunLog, RunHeader]]:
        """Those of the same command come first, and then the latest. The team's come after the cache's own."""

        def read() -> list[tuple[RunLog, RunHeader]]:
            found: dict[str, tuple[RunLog, RunHeader]] = {}
            for store in filter(None, (self._store, self._store.team)):
                with suppress(CacheappError):
                    log = log_of(store)
                    headers = sorted(log.headers(_MOST_RUNS), key=lambda each: each.command != self._header.command)
                    found |= {each.id: (log, each) for each in headers if each.id not in (*found, self._header.id)}
            return [pair for pair in found.values() if pair[1].source != "recording"]

        return [(log_of(self._store), self._only.header)] if self._only else self._once("headers", read)

    def _records(self, counts: Callable[[RunHeader], bool]) -> Iterator[RunRecord]:
        if self._only:
            yield self._only
            return
        room, fetched = _MOST_CALLS, 0
        for log, header in self._headers():
            if room > 0 and (log.is_on_disk or fetched < _MOST_TEAM_RUNS) and counts(header):
                room, fetched = room - header.totals.calls, fetched + (not log.is_on_disk)
                with suppress(CacheappError):
                    yield log.read(header, requests=False)

    def _once(self, name: str, read: Callable[[], T]) -> T:
        if name not in self._known:
            with self._lock:
                if name not in self._known:
                    self._known[name] = read()
        known: T = self._known[name]
        return known
