"""A run that is under way: it gives each call its draw and its key, and notes what became of it."""

import heapq
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from cacheapp.core import secrets
from cacheapp.core.errors import CacheappError, Unavailable
from cacheapp.core.limits import MIB
from cacheapp.core.lookup import CacheEvent
from cacheapp.core.reply import Entry, KeptRequest, Reply
from cacheapp.providers.requests import ModelRequest
from cacheapp.runs.command import without_secrets
from cacheapp.runs.earlier import EarlierEntries
from cacheapp.runs.provenance import MAX_CLIENTS, Provenance
from cacheapp.runs.record import HIT, MISS, UNCACHED, RunCall, RunFlags, RunHeader, RunRecord, check_name
from cacheapp.runs.recorder import Recorder
from cacheapp.runs.replay import Replay
from cacheapp.runs.volatile import KeyParts, KeyRules
from cacheapp.stores.base import Store
from cacheapp.system import processes

# With these, the call or its reply is at fault. With any other reason it is the cache that did not store it.
_UNCACHEABLE = frozenset(
    {"error-status", "failed", "unfinished", "unreadable", "credential", "too-large", "invalid", "empty"}
    | {"left-early", "upstream-failed", "background", "not-json"}
)
_MOST_REQUEST_TEXT = 256 * MIB
_LONGEST_WORD, _LONGEST_COMMAND = 20_000, 60_000


def new_header(
    name: str | None, command: Sequence[str], source: str, flags: RunFlags, key_variables: Sequence[str] = ()
) -> RunHeader:
    now = round(time.time(), 6)
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{os.urandom(3).hex()}"
    named = None if name is None else check_name(name)
    header = RunHeader(run_id, now, named, _shortened(without_secrets(command)), source, flags, now)
    if source == "proxy" or flags.offline:
        return header
    return replace(header, key_variables=key_variables, provenance=Provenance.here(), process=processes.own_name())


class Draws:
    """Gives each request the lowest draw that is neither used up nor held by a call in flight."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next: Counter[str] = Counter()
        self._returned: dict[str, list[int]] = {}

    def take(self, identity: str) -> int:
        with self._lock:
            if returned := self._returned.get(identity):
                return heapq.heappop(returned)
            self._next[identity] += 1
            return self._next[identity] - 1

    def give_back(self, identity: str, draw: int) -> None:
        """Free a draw whose call gave the program no kept reply, so that its retry takes it."""
        with self._lock:
            heapq.heappush(self._returned.setdefault(identity, []), draw)


class ActiveRun:
    def __init__(
        self,
        header: RunHeader,
        store: Store,
        *,
        keep_prompts: bool,
        remember: bool = True,
        replay: Replay | None = None,
    ) -> None:
        """Without `remember`, calls go only to the recorder, as for a run on the proxy that never ends."""
        flags = header.flags
        self.header, self.keep_prompts, self._remember = header, keep_prompts, remember
        self.rules = KeyRules(flags.ignore, flags.mask, flags.alias)
        self.replay = replay
        self.recorder: Recorder | None = None
        self.team_recorder: Recorder | None = None
        """Tells the team's cache of the calls as they are made, so that its limit spares their replies."""
        self.is_recorded = False
        self.has_replaced = False
        """Whether it wrote over an entry, which may have left a version that no run names."""
        self.clients: set[str] = set()
        self.calls: list[RunCall] = []
        self.notes: Counter[str] = Counter()
        """How often something happened that is no call's outcome, such as a request that passed through."""
        self.draws, self.earlier = Draws(), EarlierEntries(replay or store, self.rules)
        self.refreshed: set[str] = set()
        self._lock, self._last_time, self._request_text = threading.Lock(), 0.0, 0

    def begin(self, call: ModelRequest, credentials: frozenset[str], *, names_draw: bool) -> "CallInRun":
        """Take a draw for a call. What this returns must be ended, or the draw stays held."""
        parts = None
        if self.rules:
            used: set[str] = set()
            parts = self.rules.apply(KeyParts(call.target, call.headers, call.fields()), used)
            self.rules.unused -= used
        begun = CallInRun(self, call, credentials, parts, self.now())
        begun.group = begun.key_of(0)
        begun.holds_draw = not (names_draw or self.header.flags.one_draw)
        draw = self.draws.take(begun.group) if begun.holds_draw else call.draw
        begun.call = replace(call, key=begun.key_of(draw) if draw else begun.group, draw=draw)
        return begun

    def now(self) -> float:
        """The time, to the microsecond and never twice the same, so that it puts the calls in order."""
        with self._lock:
            self._last_time = round(max(time.time(), self._last_time + 2e-6), 6)
            return self._last_time

    def note(self, what: str) -> None:
        with self._lock:
            self.notes[what] += 1

    def note_client(self, user_agent: str) -> None:
        if user_agent and user_agent not in self.clients and len(self.clients) < MAX_CLIENTS:
            self.clients.add(user_agent)

    def add(
        self,
        call: RunCall,
        reply: Reply | None = None,
        entry: Entry | None = None,
        request: Callable[[], KeptRequest | None] = lambda: None,
    ) -> RunCall:
        """Note a call that has ended. `entry` holds the reply that the program got, if that was kept."""
        reply = entry.reply if entry else reply
        call = replace(
            call,
            outcome=UNCACHED if call.reason in _UNCACHEABLE else call.outcome,
            seconds=round(max(0, time.time() - call.time), 4),
            model=(reply and reply.model) or call.model,
            usage=reply.usage if reply and reply.usage.total is not None else None,
            cost=reply.usage.cost if reply else None,
            reply=entry.reply_hash if entry else None,
        )
        kept = None if call.outcome == HIT or (entry and entry.request) else request()
        with self._lock:
            if kept and self._request_text < _MOST_REQUEST_TEXT:
                self._request_text += len(kept.body) * self._remember
                call = replace(call, request=kept)
            if self._remember:
                self.calls.append(call)
            if self.replay:
                self.replay.count(call)
        self._write_down(call)
        return call

    def amend(self, call: RunCall, entry: Entry) -> RunCall:
        """Name another reply for a call: that of a stream, which went on after its end marker."""
        amended = replace(call, reply=entry.reply_hash, seconds=round(max(0, time.time() - call.time), 4))
        with self._lock:
            for place in reversed(range(len(self.calls))):
                if self.calls[place] is call:
                    self.calls[place] = amended
                    break
        self._write_down(amended)
        return amended

    def as_recorded(self, call: RunCall) -> RunCall:
        """In memory a miss keeps its request, to be explained. A record has it only where no entry could."""
        return call if not call.request or (self.keep_prompts and not call.has_entry) else replace(call, request=None)

    def _write_down(self, call: RunCall) -> None:
        for recorder in filter(None, (self.recorder, self.team_recorder)):
            recorder.add(self.as_recorded(call))

    def record(self) -> RunRecord:
        """The run so far."""
        with self._lock:
            calls = self.calls.copy()
        return RunRecord.of(self.header, calls)

    def finish(self, exit_status: int | None) -> RunRecord:
        now = self.now()
        provenance = replace(self.header.provenance, clients=tuple(sorted(map(secrets.mask, self.clients.copy()))))
        self.header = replace(self.header, ended=now, updated=now, exit_status=exit_status, provenance=provenance)
        record, recorder, team_recorder = self.record(), self.recorder, self.team_recorder
        self.calls, self.recorder, self.team_recorder = list(record.calls), None, None
        self.is_recorded = bool(recorder and recorder.finish(record))
        if team_recorder:
            team_recorder.stop()
        return record


@dataclass
class CallInRun:
    """One model call within a run. `call` has the key and the draw that the run gave it."""

    run: ActiveRun
    sent: ModelRequest
    credentials: frozenset[str]
    parts: KeyParts | None
    started: float
    group: str = ""
    holds_draw: bool = False
    is_over: bool = False

    def __post_init__(self) -> None:
        self.call = self.sent
        self._noted: tuple[RunCall, Entry | None] | None = None

    def key_of(self, draw: int) -> str:
        return self.parts.key(draw) if self.parts else self._key_as_sent(draw)

    @cached_property
    def kept(self) -> KeptRequest:
        return replace(self.call.kept(self.credentials), alias=self.parts.alias if self.parts else None)

    @property
    def was_refreshed(self) -> bool:
        return self.call.key in self.run.refreshed

    def find(self, peek: Callable[[str], CacheEvent]) -> CacheEvent:
        """Look up the call's key, and then what an earlier run stored for it without this run's rules."""
        event, draw = peek(self.call.key), self.call.draw
        if event.entry or event.error or not self.parts:
            return event
        # A kept request lacks the values that were taken for credentials, so it cannot vouch for those.
        seen = self.run.rules.apply_to_kept(self.kept)
        is_whole = (seen.fields, seen.target.query) == (self.parts.fields, self.parts.target.query)
        try:
            earlier = self.run.earlier.key_for(self.kept, draw, self.key_of) if is_whole else None
        except CacheappError as error:
            return event._replace(reason=error.code, error=Unavailable(str(error), error.code))
        if earlier and (found := peek(earlier)).entry:
            return found
        # Otherwise only the very same request can be recognised.
        as_sent = self._key_as_sent(draw)
        found = event if as_sent == event.key else peek(as_sent)
        return found if found.entry and not (is_whole and found.entry.request) else event

    def end(self, entry: Entry | None, reason: str | None, *, hit: bool, delivered: bool, reply: Reply | None) -> None:
        """Use up the draw if a kept reply reached the program, or else free it.

        A second call changes only which reply is named.
        """
        if self.is_over:
            if self._noted and entry and delivered and self._noted[1] not in (None, entry):
                self._noted = self.run.amend(self._noted[0], entry), entry
            return
        self.is_over, run, call = True, self.run, self.call
        # Offline, nothing will fill a gap, and the draws after it may well be there.
        if self.holds_draw and not (entry and delivered) and reason != "offline":
            run.draws.give_back(self.group, call.draw)
        if entry and run.header.flags.refresh:
            run.refreshed.add(call.key)
        if entry and reason == "request-too-large":
            run.note(reason)
        made = RunCall(
            self.started,
            entry.key if entry else call.key,
            call.draw,
            HIT if hit else MISS,
            None if entry else reason or "left-early",
            host=call.target.address,
            model=call.model,
            group=self.group[:16],
            own_key=call.key if entry and entry.key != call.key else None,
        )
        self._noted = run.add(made, reply, entry, lambda: self.kept), entry

    def _key_as_sent(self, draw: int) -> str:
        sent = self.sent
        return sent.key if draw == sent.draw else KeyParts(sent.target, sent.headers, sent.fields()).key(draw)


def _shortened(command: list[str]) -> list[str]:
    """A header is read whole for every listing, so a script that was passed as an argument is cut, and says so."""
    words = [word if len(word) <= _LONGEST_WORD else f"{word[:_LONGEST_WORD]}[cut]" for word in command]
    ends = accumulate(len(word) + 3 for word in words)
    kept = [word for word, end in zip(words, ends, strict=True) if end <= _LONGEST_COMMAND]
    return kept + [f"[{len(words) - len(kept):,} more arguments]"] * (len(kept) < len(words))
