"""A run that is under way: what its calls share, and the notes of what became of them."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cacheapp.core import secrets
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry, KeptRequest, Reply
from cacheapp.runs.draws import Draws
from cacheapp.runs.earlier import EarlierEntries
from cacheapp.runs.hosts import RunHosts
from cacheapp.runs.log import log_of
from cacheapp.runs.precedents import Precedents
from cacheapp.runs.record import COMPANION, HIT, MISS, UNCACHED, RunCall, RunHeader, RunRecord
from cacheapp.runs.replay import Replay
from cacheapp.runs.volatile import KeyRules
from cacheapp.runs.weights import Weights
from cacheapp.runs.writer import RecordWriter
from cacheapp.stores.base import Store

# With these, the call or its reply is at fault. With any other reason it is the cache that did not store it.
_UNCACHEABLE = frozenset(
    {"error-status", "failed", "unfinished", "unreadable", "credential", "too-large", "invalid", "empty"}
    | {"left-early", "upstream-failed", "not-json"}
)
EARLIER_CONVERSATION = "earlier-conversation"
UNKNOWN_WEIGHTS = "unknown-weights"
_MOST_REQUEST_TEXT, _MOST_HOSTS, _MOST_CLIENTS = 256 * MIB, 200, 20


class ActiveRun:
    def __init__(
        self,
        header: RunHeader,
        store: Store,
        *,
        remember: bool = True,
        replay: Replay | None = None,
    ) -> None:
        """Without `remember`, calls go only to the recorder, as for a run on the proxy that never ends."""
        flags = header.flags
        self.header, self.keep_prompts, self._remember = header, not flags.no_prompts, remember
        self._team_takes_prompts = bool(store.team and store.team.takes_prompts)
        self.rules = KeyRules(flags)
        self.replay = replay
        self.writer: RecordWriter | None = None
        self.team_writer: RecordWriter | None = None
        """Tells the team's cache of the calls as they are made, so that its limit spares their replies."""
        self.is_recorded = False
        self.has_replaced = False
        """Whether it wrote over an entry, which may have left a version that no run names."""
        self.clients: set[str] = set()
        self.calls: list[RunCall] = []
        self.notes: Counter[str] = Counter()
        """How often something happened that is no call's outcome."""
        self.draws, self.earlier = Draws(), EarlierEntries(store, self.rules)
        self.precedents = Precedents(store, header, replay.record if replay else None)
        self.hosts = RunHosts(flags, os.environ, self.precedents.hosts)
        self.counted_replies: set[str] = set()
        """The ids of the replies that count as calls already, since a job's result may be fetched again."""
        self.jobs: dict[str, Callable[[], None]] = {}
        """By the path of a job's state, what frees the draw of the request that started it."""
        self.job_charges: dict[str, Callable[[Reply], None]] = {}
        """By the same path, what charges a budget the real cost of a job that this run submitted."""
        self.continued = {} if replay else _continued_keys(store, flags.continues)
        """The entries that the runs which it continues used, each with its caller."""
        self.has_scopes = not replay or replay.record.header.key_version > 1
        self.weights = Weights(self.precedents, self.rules, self._note_weights)
        self.histories: dict[str, tuple[str, bool]] = {}
        """By the id of a conversation that the provider holds: a hash of its turns, and whether all were hits."""
        self.own_conversations: set[str] = set()
        """The ids of those that began in this run, so that it knows all of their turns."""
        self.has_replicate_by_variable = False
        self.keyed_headers = [name.lower().replace("_", "-") for name in flags.header]
        self.outside: dict[str, Any] = {}
        """For a run in this process, the test or the cell in which it began. That is no scope within it."""
        self.lost_hooks: set[str] = set()
        """What to say of each process that ran without the start-up hook."""
        self.sampled_hits: set[str] = set()
        self.refreshed: set[str] = set()
        self._lock, self._last_time, self._request_text = threading.Lock(), 0.0, 0

    def _note_weights(self, server_and_model: str, weights: str) -> None:
        self.header = replace(self.header, weights={**self.header.weights, server_and_model: weights})
        for writer in filter(None, (self.writer, self.team_writer)):
            writer.change_header(self.header)

    def note_cloud_project(self, project: str) -> None:
        if not self.header.cloud_project:
            self.header = replace(self.header, cloud_project=project)

    def now(self) -> float:
        """The time, to the microsecond and never twice the same, so that it puts the calls in order."""
        with self._lock:
            self._last_time = round(max(time.time(), self._last_time + 2e-6), 6)
            return self._last_time

    def note(self, what: str) -> None:
        with self._lock:
            self.notes[what] += 1

    def note_client(self, user_agent: str) -> None:
        if user_agent and user_agent not in self.clients and len(self.clients) < _MOST_CLIENTS:
            self.clients.add(user_agent)

    def add(
        self,
        call: RunCall,
        reply: Reply | None = None,
        entry: Entry | None = None,
        request: Callable[[], KeptRequest | None] = lambda: None,
    ) -> RunCall:
        """Note a call that has ended. `entry` holds the reply that the program got, if that was kept."""
        # The loser of a race is given the winner's reply, but has paid for its own.
        paid = reply if call.outcome == MISS else None
        reply = None if call.outcome == COMPANION else entry.reply if entry else reply
        billed = (paid or reply).usage if reply else None
        call = replace(
            call,
            outcome=UNCACHED if call.reason in _UNCACHEABLE else call.outcome,
            seconds=round(max(0, time.time() - call.time), 4),
            model=(reply and reply.model) or call.model,
            usage=billed if billed and billed.total is not None else None,
            cost=billed.cost if billed else None,
            reply=entry.reply_hash if entry else None,
            served_model=reply.served_model if reply and reply.served_model != reply.model else None,
        )
        kept = None if call.outcome in (HIT, COMPANION) or (entry and entry.request) else request()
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
        call = self.as_recorded(call)
        if writer := self.writer:
            writer.add(call)
        if writer := self.team_writer:
            writer.add(call if self._team_takes_prompts else replace(call, request=None))

    def record(self) -> RunRecord:
        """The run so far."""
        with self._lock:
            calls = self.calls.copy()
        return RunRecord.of(self.header, calls)

    def finish(self, exit_status: int | None, *, was_signalled: bool = False) -> RunRecord:
        now = self.now()
        clients = sorted(map(secrets.Blanker().text, self.clients.copy()))
        self.header = replace(self.header, ended=now, updated=now, exit_status=exit_status, clients=clients)
        self.hosts.note_unfinished_jobs()
        named = self.hosts.called, self.hosts.reached, self.hosts.refused
        called, reached, refused = (sorted(each.copy())[:_MOST_HOSTS] for each in named)
        self.header = replace(self.header, hosts=called, reached=reached, refused=refused, was_signalled=was_signalled)
        record, writer, team_writer = self.record(), self.writer, self.team_writer
        self.calls, self.writer, self.team_writer = list(record.calls), None, None
        self.is_recorded = bool(writer and writer.finish(record))
        if team_writer:
            team_writer.stop()
        return record


def _continued_keys(store: Store, run_id: str | None) -> dict[str, str | None]:
    keys: dict[str, str | None] = {}
    log, seen = log_of(store), set()
    while run_id and run_id not in seen and (header := log.get(run_id)):
        seen.add(run_id)
        keys |= {
            key: call.caller for call in log.read(header, requests=False).answered for key in (call.key, call.asked_key)
        }
        run_id = header.flags.continues
    return keys
