"""Explains misses, from a cache's kept requests, its trash and the records of its earlier runs.

Similarity only explains. It never serves a reply.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from cacheapp.core import textdiff
from cacheapp.core.errors import CacheappError
from cacheapp.core.jsontext import Node
from cacheapp.core.lookup import describe
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.runs import outline
from cacheapp.runs.differences import Difference, differences, volatile_kinds
from cacheapp.runs.divergence import Divergence
from cacheapp.runs.explanation import CHANGED, NEW, NEW_DRAW, NOT_STORED, REMOVED, Explanation
from cacheapp.runs.log import batches_of, log_of
from cacheapp.runs.outline import Outline
from cacheapp.runs.record import HIT, MISS, RunCall, RunHeader, RunRecord
from cacheapp.runs.similar import SimilarRequests
from cacheapp.runs.volatile import KeyRules, stored_rules
from cacheapp.stores.base import Store

_EARLIER_RUNS, _EARLIER_CALLS = 50, 500_000
_MOST_COMPARED, _MOST_TOLD = 40, 3
_SIMILAR = 0.5


class _Nearest(NamedTuple):
    key: str
    request: Outline
    differences: list[Difference]


class Explainer:
    """Holds the index of one cache's kept requests, which `read` brings up to date. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self.store, self.index = store, SimilarRequests()
        self.entries_read = 0
        self.lock = threading.RLock()
        self._seen: set[int] = set()
        self._reading: Iterator[Entry] | None = None
        self._listing_began = self._next_listing = 0.0

    def read(self, seconds: float = math.inf, progress: Progress = no_progress, skip: Sequence[str] = ()) -> bool:
        """Read the entries that are new, for at most so long. Returns whether all have been read."""
        if self.store.rest:
            return True
        deadline, asked = time.monotonic() + seconds, time.monotonic()
        if not self.lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        try:
            self._seen.update(map(hash, skip))
            while self._reading or self._listing_began < asked:
                if self._reading is None:
                    self._listing_began = time.monotonic()
                    stores = filter(None, (self.store, self.store.fallback))
                    self._reading = (entry for store in stores for entry in store.entries(self._has_read))
                reading, self._reading = self._reading, None
                for entry in reading:
                    self._seen.add(hash(entry.key))
                    self.index.add(entry)
                    self.entries_read += 1
                    progress(self.entries_read, 0)
                    if time.monotonic() > deadline:
                        self._reading = reading
                        return False
            return True
        finally:
            self.lock.release()

    def explain(
        self, record: RunRecord, rules: KeyRules | None = None, *, quick: bool = False
    ) -> Iterator[Explanation]:
        """One explanation for each miss, in order. Call `read` first. `rules` are given for a run of one's own."""
        if self.store.rest:
            return self._ask_server(record, quick)
        return _RunExplainer(self, record, rules or stored_rules(record.header.flags)).explanations()

    def explain_now(
        self, call: RunCall, header: RunHeader | None, seconds: float, rules: KeyRules | None = None
    ) -> str:
        """The line for a refusal in strict replay. It is blank if nothing can be told within the time."""
        header, began = header or RunHeader("none", call.time, source="none"), time.monotonic()
        with suppress(CacheappError):
            # Listing a large cache takes long, so a flood of misses does it only now and then.
            if call.request and (self._reading or began >= self._next_listing):
                if not self.read(seconds):
                    return ""
                self._next_listing = time.monotonic() + min(60, 10 * (time.monotonic() - self._listing_began))
            told = next(self.explain(RunRecord(header, [call]), rules, quick=True), None)
            return told.line if told and (call.request or told.reason != NEW) else ""
        return ""

    @cached_property
    def history(self) -> "_History":
        return _History(self.store)

    def _has_read(self, key: str) -> bool:
        return hash(key) in self._seen

    def _ask_server(self, record: RunRecord, quick: bool) -> Iterator[Explanation]:
        """A request leaves this machine only for a cache that keeps prompts."""
        server, header = self.store.rest, record.header
        assert server is not None
        missed = {call.group for call in record.calls if call.outcome == MISS}
        # A hit on the same request shows that a miss is only a new draw.
        misses = (call for call in record.calls if call.outcome == MISS or (call.group and call.group in missed))
        for batch in batches_of(misses, requests=server.keeps_prompts()):
            told = server.ask("POST", "/why", {"run": header.to_json(), "items": batch, "quick": quick}, slow=not quick)
            yield from map(Explanation.from_json, Node(told)["explanations"])


class _History:
    """For each of the latest runs, its keys and why their replies were not stored. None means that one was."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read: dict[tuple[str, int], dict[str, str | None]] = {}

    def before(self, header: RunHeader) -> list[dict[str, str | None]]:
        if not (log := log_of(self._store)):
            return []
        room, found = _EARLIER_CALLS, {}
        earlier = (each for each in log.headers() if each.id != header.id and each.started < header.started)
        for each in islice(earlier, _EARLIER_RUNS):
            version = each.id, each.totals.calls
            if (reasons := self._read.get(version)) is None:
                calls = log.read(each, requests=False).calls
                reasons = {call.key: call.reason for call in calls if call.reason != "offline"}
                reasons |= {call.key: None for call in calls if call.has_entry}
            found[version] = reasons
            if (room := room - len(reasons)) <= 0:
                break
        self._read = found
        return list(found.values())


class _RunExplainer:
    def __init__(self, explainer: Explainer, record: RunRecord, rules: KeyRules) -> None:
        self._explainer, self._store, self._record, self._rules = explainer, explainer.store, record, rules
        self._hit_keys = {call.key for call in record.calls if call.outcome == HIT}
        self._hit_groups = {call.group: call.key for call in record.calls if call.outcome == HIT and call.group}
        self._earlier = explainer.history.before(record.header)
        self._trash = [batch.reader() for batch in self._store.trash.batches()] if self._store.medium else []
        self._outline_of = lru_cache(maxsize=256)(self._load_outline)

    def explanations(self) -> Iterator[Explanation]:
        divergence = Divergence()
        for call in self._record.calls:
            if call.outcome == MISS:
                entry = self._find(call.key)
                kept = call.request or (entry.request if entry else None)
                told = self._explain(call, entry, kept)
                if kept:
                    reply = entry.reply if entry else None
                    root = divergence.root_of(call.key, outline.outline(kept, self._rules), reply)
                    told = replace(told, follows=root) if told.reason in (CHANGED, NEW) else told
                yield told

    def _explain(self, call: RunCall, entry: Entry | None, kept: KeptRequest | None) -> Explanation:
        key, header = call.key, self._record.header
        if header.flags.refresh:
            return Explanation(key, NEW, "the run was a refresh, which asks the model again")
        if entry and entry.as_seen and header.source == "none":
            return Explanation(key, NOT_STORED, "a run kept the reply as it saw it, and only a run serves that", key)
        for reasons in self._earlier:
            if reason := reasons.get(key):
                return Explanation(key, NOT_STORED, f"an earlier run's reply was not stored ({describe(reason)})")
            if key in reasons:
                return Explanation(key, REMOVED, "an earlier run used the entry, and it has been removed since")
        if any(reader.holds(key) for reader in self._trash):
            return Explanation(key, REMOVED, "the entry is in the trash")
        more = "the same request was asked more often than before, and each time is a draw of its own"
        if call.group in self._hit_groups:
            return Explanation(key, NEW_DRAW, more, self._hit_groups[call.group])
        if kept is None:
            return Explanation(key, NEW, "the request was not kept, so it cannot be compared with earlier ones")
        if self._explainer.entries_read and not len(self._explainer.index):
            return Explanation(key, NEW, "the cache's entries have no kept requests to compare it with")
        request = outline.outline(kept, self._rules)
        nearest = self._nearest(call, kept, request)
        if nearest is None or self._is_another_question(nearest, request):
            return Explanation(key, NEW, "no earlier request is like it")
        if not nearest.differences:
            if call.draw or self._draw_of(nearest.key):
                return Explanation(key, NEW_DRAW, more, nearest.key)
            other = "the same request is kept under another key, as when --ignore, --mask or --alias is left out"
            return Explanation(key, CHANGED, other, nearest.key)
        phrases, flags = zip(*(each.describe() for each in nearest.differences[:_MOST_TOLD]), strict=True)
        rest = len(nearest.differences) - len(phrases)
        message = "; ".join(phrases) + (f"; and {rest:,} more fields differ" if rest else "")
        flag = " ".join(dict.fromkeys(filter(None, flags))) if all(flags) and not rest else None
        return Explanation(key, CHANGED, message, nearest.key, nearest.differences, flag)

    def _nearest(self, call: RunCall, kept: KeptRequest, request: Outline) -> _Nearest | None:
        header = self._record.header
        # A run on the proxy has no end, so its own earlier calls may be an earlier execution's.
        before = call.time if header.source == "proxy" else header.started
        best: tuple[float, _Nearest] | None = None
        top, compared = None, 0
        with self._explainer.lock:
            for candidate in self._explainer.index.search(outline.outline(kept), before):
                if compared >= _MOST_COMPARED or (top and candidate.score < top / 3):
                    break
                loaded = ((key, self._outline_of(key)) for key in candidate.keys if key != call.key)
                if found := next(((key, other) for key, other in loaded if other is not None), None):
                    top, compared = top or candidate.score, compared + 1
                    differing = differences(found[1], request)
                    size = sum(each.size for each in differing[:50])
                    if best is None or size < best[0]:
                        best = size, _Nearest(*found, differing)
        return best[1] if best else None

    def _is_another_question(self, nearest: _Nearest, request: Outline) -> bool:
        """Whether the nearest request only shares a template. One that this run still asks has not been changed."""
        was, now = outline.question(nearest.request), outline.question(request)
        if was == now or volatile_kinds(was, now):
            return False
        return nearest.key in self._hit_keys or textdiff.similarity(was, now) <= _SIMILAR

    def _load_outline(self, key: str) -> Outline | None:
        entry = self._find(key)
        return outline.outline(entry.request, self._rules) if entry and entry.request else None

    def _draw_of(self, key: str) -> int:
        entry = self._find(key)
        return entry.request.draw if entry and entry.request else 0

    def _find(self, key: str) -> Entry | None:
        found = (store.find(key) for store in (self._store, self._store.fallback) if store and key)
        return next(filter(None, found), None)
