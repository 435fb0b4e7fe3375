"""The record of a run: its header and its calls, and their JSON. A record is a stranger's data, like an entry."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from cacheapp.core import jsontypes, keys, secrets, wire
from cacheapp.core.counts import hit_rate
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import APART, Amount, Count, Label, Time, about
from cacheapp.core.reply import KeptRequest, Reply, ReplyRef, Usage
from cacheapp.formats import layout
from cacheapp.providers import prices
from cacheapp.providers.prices import OwnPrice
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.replicates import replicate_in
from cacheapp.system import processes

HIT, MISS, UNCACHED, COMPANION = OUTCOMES = ("hit", "miss", "uncached", "kept")
"""An uncached call is one whose reply no cache would keep, such as an error.

What only goes with a call, such as an upload, is `kept`. It does not count as a call.
"""
NO_HASHES = "The record is from before replies had hashes. It goes by keys and dates, so its replies cannot be checked."
PURGED = "[purged]"
"""Stands in a command for an argument whose text was purged."""
MAX_NAME, MAX_CALLS = 200, 1_000_000
HEARTBEAT_SECONDS = 10

_IS_ID = re.compile(layout.RUN_ID_PATTERN).fullmatch
_Key = Annotated[str, Meta(pattern=f"^({keys.KEY_PATTERN}|)$(?!\\n)")]
_Hash = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
_UNPAID = ("offline", "budget", "error-status", "upstream-failed")
_NOT_COUNTS = ("provenance", "cost")
_UNSAID = ("user", "commit", "tree_changed", "clients", "process", "cloud_project")


def check_name(name: str) -> str:
    if not (isinstance(name, str) and name.strip() == name and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise BadInput(f"A run's name is 1 to {MAX_NAME} printable characters, with no space at either end.")
    return name


@dataclass(frozen=True, slots=True)
class RunCall:
    """One model call. `reason` says why its reply was not stored."""

    time: Time
    key: _Key = ""
    draw: Count = 0
    outcome: Annotated[str, Meta(extra_json_schema={"enum": OUTCOMES})] = MISS
    reason: Label | None = None
    seconds: Amount = 0.0
    host: Label | None = None
    model: Label | None = None
    usage: Usage | None = None
    cost: Annotated[Amount | None, about("Dollars: spent on a miss, or saved by a hit. Null if unknown.")] = None
    group: Annotated[Label, about("The same for all draws of a request, and for those that rules make alike.")] = ""
    scope: Annotated[Label | None, about("What its sample is for, where that is part of its key.")] = None
    caller: Annotated[Label | None, about("The task or thread that made it. A rerun gives that the same draw.")] = None
    served_model: Label | None = None
    own_key: Annotated[_Key | None, about("Its own key, where an entry under another key answered it.")] = None
    reply: Annotated[_Hash | None, about("The SHA-256 of the reply that it got. Older records have none.")] = None
    status: Annotated[Count | None, about("The HTTP status of a call that failed.")] = None
    request: Annotated[KeptRequest | None, APART] = None
    """Only for a call whose request no entry holds."""
    cause: Annotated[Mapping[str, Any] | None, APART] = None
    """Why it missed, as that was told when the run ended. It is an `Explanation` as JSON."""
    recorded: Annotated[Reply | None, APART] = None
    """For a step of a harnessr recording, what that says of the reply."""

    @property
    def ref(self) -> ReplyRef:
        return ReplyRef(self.key, self.reply or "")

    @property
    def asked_key(self) -> str:
        """The key under which a rerun asks for it."""
        return self.own_key or self.key

    @property
    def nearest(self) -> str:
        """The key of the request that its cause compares it with, if any."""
        return Node(self.cause)["nearest"].text

    @property
    def ended(self) -> float:
        return self.time + self.seconds

    @property
    def identity(self) -> tuple[float, str, int]:
        """Tells a call that was recorded twice from two calls. No two calls of one process have the same time."""
        return self.time, self.key, self.draw

    @property
    def has_entry(self) -> bool:
        return self.outcome in (HIT, COMPANION) or (self.outcome == MISS and self.reason is None)

    @property
    def is_paid(self) -> bool:
        """Whether the provider may charge for it. None does for an error, but one does for a stream that broke off."""
        return self.outcome in (MISS, UNCACHED) and (self.reason not in _UNPAID or self.status == 200)

    def priced(self, own: Mapping[str, OwnPrice] = prices.NO_PRICES) -> Self:
        if self.cost is not None or not (self.usage and self.model):
            return self
        dollars = prices.cost(self.host, self.model, self.usage, own)
        return self if dollars is None else replace(self, cost=float(dollars))

    def to_json(self) -> dict[str, Any]:
        """Without its request and its cause, which are saved apart so that a purge can delete them."""
        made = {name: value for name, value in jsontypes.dump(self).items() if value is not None or name == "cost"}
        if usage := made.get("usage"):
            made["usage"] = {name: each for name, each in usage.items() if each is not None and name not in _NOT_COUNTS}
        return made

    @classmethod
    def from_json(cls, value: object) -> Self:
        call, body = jsontypes.load(cls, value), Node(value)
        if body["outcome"].text not in OUTCOMES:
            raise BadInput(f"A call needs an `outcome` that is one of {', '.join(OUTCOMES)}.")
        if not (body["request"] or body["cause"]):
            return call
        text = jsontypes.convert(value, CallText)
        return replace(call, request=wire.request_from_json(body["request"].value), cause=text.cause)


class CallText(Struct):
    """What a call has over REST beside its line in the record. It may hold the text of a prompt."""

    request: wire.RequestJson | None = None
    cause: Annotated[dict[str, Any] | None, about("Why it missed, in the form of an explanation.")] = None


@dataclass(frozen=True, slots=True)
class Totals:
    """`spent` and `saved` leave out the `unpriced` calls, and are None if those are all that there are."""

    calls: Annotated[Count, about("The sum of the next three, unless the record is damaged.")] = 0
    hits: Count = 0
    misses: Count = 0
    uncached: Annotated[Count, about("Calls whose replies no cache would keep, such as errors.")] = 0
    spent: Amount | None = None
    saved: Amount | None = None
    unpriced: Count = 0
    repeats: Annotated[Count, about("Calls that were not the first of their group.")] = 0
    borrowed: Annotated[Count, about("Hits on an entry under another key than the call's own.")] = 0
    kept: Annotated[Count, about("The uploads, jobs, lists and redirects. These are not counted as calls.")] = 0
    has_own_prices: Annotated[bool, APART] = False

    @classmethod
    def of(cls, calls: Sequence[RunCall]) -> Self:
        """Add up calls that have been priced."""
        counts = Counter(call.outcome for call in calls)
        paid = [call.cost for call in calls if call.is_paid]
        spared = [call.cost for call in calls if call.outcome == HIT]
        outcomes = counts[HIT], counts[MISS], counts[UNCACHED]
        groups = [call.group for call in calls if call.group]
        reuse = len(groups) - len(set(groups)), sum(call.own_key is not None for call in calls)
        money = _sum(paid), _sum(spared), paid.count(None) + spared.count(None)
        return cls(sum(outcomes), *outcomes, *money, *reuse, counts[COMPANION])

    def with_own_prices(self, calls: Iterable[RunCall], own: Mapping[str, OwnPrice]) -> Self:
        """Add what an admin's prices make of those calls that have no cost."""
        unpriced = (call for call in calls if call.cost is None and call.model in own)
        found = [call for call in (each.priced(own) for each in unpriced) if call.cost is not None]
        paid, spared = (
            [call.cost for call in found if call.is_paid],
            [call.cost for call in found if call.outcome == HIT],
        )
        spent, saved = (_sum([known, *more]) for known, more in ((self.spent, paid), (self.saved, spared)))
        count = len(paid) + len(spared)
        return replace(self, spent=spent, saved=saved, unpriced=max(0, self.unpriced - count), has_own_prices=count > 0)

    @property
    def hit_rate(self) -> float | None:
        """As a cache's counters have it: a call that got an error was looked up too, and was not found."""
        return hit_rate(self.hits, self.misses + self.uncached)


@dataclass(frozen=True, slots=True)
class RunHeader:
    """`source` is `command`, `python`, `proxy` or `recording`."""

    id: Annotated[str, APART]
    started: Time
    name: Label | None = None
    command: Sequence[str] = ()
    source: Label = "command"
    flags: RunFlags = field(default_factory=RunFlags)
    updated: Time = 0.0
    ended: Annotated[Time | None, about("Null while it runs, and if it was killed.")] = None
    exit_status: Annotated[int, Meta(gt=-(2**32), lt=2**32)] | None = None
    totals: Annotated[Totals, APART] = Totals(spent=0.0, saved=0.0)
    key_variables: Annotated[Sequence[str], about("The names of the providers' keys that it had.")] = ()
    user: Annotated[Label | None, about("Who ran it. This and the next three are only claims.")] = None
    commit: Label | None = None
    tree_changed: Annotated[bool | None, about("Whether a file that git tracks differed from the commit.")] = None
    clients: Annotated[Sequence[str], about("The User-Agent of each client that made a call.")] = ()
    process: Annotated[Label | None, about("Names its process until it ends, so that a kill is known at once.")] = None
    key_version: Annotated[Count, about("From 2 on, keys may cover a scope, weights and a history.")] = 1
    weights: Annotated[Mapping[str, str], about("What each self-hosted server serves.")] = field(default_factory=dict)
    hosts: Annotated[Sequence[str], about("Those that it sent model calls to.")] = ()
    reached: Annotated[Sequence[str], about("The hosts that were sent something that is not cached.")] = ()
    refused: Annotated[Sequence[str], about("Those that it refused, being offline.")] = ()
    cloud_project: Annotated[Label | None, about("The project in its calls to Vertex, for a replay.")] = None
    was_signalled: Annotated[bool, about("Whether it was told to stop, as by Ctrl-C, whatever its status.")] = False

    @property
    def state(self) -> str:
        """`ended`, `running`, `interrupted`, or `open` for a run on the proxy, which has no end."""
        if self.ended is not None:
            return "ended"
        is_killed = self.process is not None and processes.has_ended(self.process)
        # Another machine's clock may be ahead of this one.
        if abs(time.time() - self.updated) < 3 * HEARTBEAT_SECONDS and not is_killed:
            return "running"
        return "open" if self.source == "proxy" else "interrupted"

    @property
    def label(self) -> str:
        """For messages. The id tells runs of one name apart."""
        return f"{self.name} ({self.id})" if self.name else self.id

    @property
    def why_incomplete(self) -> str | None:
        """Completes "The run ...", if its program may have had more to ask."""
        if self.source == "proxy":
            return None
        if self.ended is None:
            return "is still going" if self.state == "running" else "was interrupted"
        if self.exit_status:
            return f"failed with exit status {self.exit_status}"
        return "was interrupted" if self.was_signalled else None

    @property
    def seconds(self) -> float:
        return max(0, (self.ended or self.updated) - self.started)

    def for_elsewhere(self) -> Self:
        """The header as it leaves the cache. It says so if the run was killed, which no other machine could tell."""
        process = processes.ENDED if self.state == "interrupted" else self.process
        return replace(self, command=secrets.blank_command(self.command), process=process)

    def is_fully_copied_to(self, other: "RunHeader | None") -> bool:
        """Whether another copy of this run's record has all that this one has."""
        if other is None or other.ended:
            return other is not None and other.totals.calls >= self.totals.calls
        # Runs of one name on two proxies have one id and other calls, so a count alone says too little.
        is_level = abs(other.updated - self.updated) < 0.001 and other.totals.calls == self.totals.calls
        return is_level and not self.ended

    def rerun_command(self, cache: str) -> str | None:
        """The line that runs it again. None unless `cacheapp run` made it."""
        named = [f"--name={self.name}"] if self.name else []
        return self._command_line(cache, [*named, *["--no-prompts"] * self.flags.no_prompts, *self._arguments()])

    def replay_command(self, cache: str) -> str | None:
        """The line that replays exactly what it got. None unless `cacheapp run` made it."""
        return self._command_line(cache, ["--replay", self.id, *(f"--pass={host}" for host in self.flags.passed)])

    def offline_command(self, cache: str) -> str | None:
        """The line that replays it from entries alone. None unless `cacheapp run` made it."""
        return self._command_line(cache, ["--offline", *self._arguments()])

    def _arguments(self) -> list[str]:
        """The replicate is named unless the command itself gives it."""
        replicate = self.flags.replicate
        is_implied = replicate is None or replicate == replicate_in(self.command).name
        return [*self.flags.arguments(), *([] if is_implied else [f"--replicate={replicate}"])]

    def _command_line(self, cache: str, flags: list[str]) -> str | None:
        if self.source != "command" or not self.command:
            return None
        return shlex.join(["cacheapp", "run", "--cache", cache, *flags, "--", *self.command])

    def to_json(self) -> dict[str, Any]:
        """As `runs --json` and REST give it."""
        shown = {"id": self.id, **jsontypes.dump(self), **jsontypes.dump(self.totals), "flags": self.flags.to_json()}
        del shown["process"]
        return shown | {"state": self.state, "replicate": self.flags.replicate or None}

    def to_stored_json(self) -> dict[str, Any]:
        """Without the state, which depends on when it is read."""
        made = self.to_json() | {"process": None if self.ended else self.process}
        unsaid = ["state", "replicate", *(name for name in _UNSAID if made[name] in (None, []))]
        return {name: value for name, value in made.items() if name not in unsaid}

    @classmethod
    def from_json(cls, run_id: str, value: object) -> Self:
        if not _IS_ID(run_id):
            raise BadInput(f"{run_id!r:.80} is not a run's id.")
        header = jsontypes.load(cls, value, id=run_id)
        return replace(header, updated=header.updated or header.started, totals=jsontypes.load(Totals, value))


class RunState(Struct):
    """What a run has over REST beside its header and its totals."""

    id: str
    state: Literal["running", "ended", "interrupted", "open"]
    replicate: str | None


@dataclass(frozen=True, slots=True)
class RunRecord:
    header: RunHeader
    calls: Sequence[RunCall]
    unread: int = 0
    """Lines of the record that could not be read, or are missing."""

    @classmethod
    def of(cls, header: RunHeader, calls: Iterable[RunCall], unread: int = 0) -> Self:
        """Put calls in order, price them and add them up.

        An ended run keeps its count of calls if some are missing, so that a copy of the record shows that too.
        """
        ordered = sorted((call.priced() for call in calls), key=lambda call: call.time)
        updated = max(header.updated, ordered[-1].time) if ordered else header.updated
        missing = max(0, header.totals.calls + header.totals.kept - len(ordered)) if header.ended else 0
        totals = replace(counted := Totals.of(ordered), calls=counted.calls + missing)
        return cls(replace(header, totals=totals, updated=updated), ordered, max(unread, missing))

    def require_whole(self) -> Self:
        """Refuse a damaged record, for work that must know all that the run used."""
        if self.unread:
            raise BadInput(f"The record of the run {self.header.id} is damaged, so what it used is not known.")
        return self

    def with_own_prices(self, own: Mapping[str, OwnPrice]) -> Self:
        return replace(self, header=replace(self.header, totals=self.header.totals.with_own_prices(self.calls, own)))

    @property
    def answered(self) -> list[RunCall]:
        """The calls whose replies it was served or stored."""
        return [call for call in self.calls if call.has_entry and call.key]

    @property
    def model_calls(self) -> list[RunCall]:
        """Those of the answered calls that a model replied to."""
        return [call for call in self.answered if call.outcome != COMPANION]

    @property
    def has_hashes(self) -> bool:
        """Whether its replies can be checked. A recording's are checked by their text."""
        return all(call.reply or call.recorded for call in self.answered)

    def with_calls(self, changed: Iterable[RunCall]) -> Self:
        """A copy in which these calls stand for those with the same identity."""
        new = {call.identity: call for call in changed}
        return replace(self, calls=[new.get(call.identity, call) for call in self.calls])

    def used_keys(self) -> list[str]:
        return sorted({call.key for call in self.answered})


def _sum(costs: Sequence[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 10) if known or not costs else None
