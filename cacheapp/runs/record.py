"""The record of a run: its header and its calls, and their JSON. A record is a stranger's data, like an entry."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from cacheapp.core import keys, secrets, wire
from cacheapp.core.counts import hit_rate
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import KeptRequest, Reply, ReplyRef, Usage
from cacheapp.formats import layout
from cacheapp.providers import prices
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.provenance import Provenance
from cacheapp.runs.replicates import replicate_in
from cacheapp.system import processes

HIT, MISS, UNCACHED, KEPT = OUTCOMES = ("hit", "miss", "uncached", "kept")
"""An uncached call is one whose reply no cache would keep, such as an error.

What only goes with a call, such as an upload, is `kept`. It does not count as a call.
"""
NO_HASHES = "The record is from before replies had hashes. It goes by keys and dates, so its replies cannot be checked."
PURGED = "[purged]"
"""Stands in a command for an argument whose text was purged."""
MAX_NAME, MAX_CALLS = 200, 1_000_000
HEARTBEAT_SECONDS = 10

_IS_ID = re.compile(layout.RUN_ID_PATTERN).fullmatch
_IS_HASH = re.compile("[0-9a-f]{64}").fullmatch
_SAVED_APART = ("request", "cause", "recorded")


def check_name(name: str) -> str:
    if not (isinstance(name, str) and name.strip() == name and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise BadInput(f"A run's name is 1 to {MAX_NAME} printable characters, with no space at either end.")
    return name


@dataclass(frozen=True, slots=True)
class RunCall:
    """One model call. `reason` says why its reply was not stored."""

    time: float
    key: str
    draw: int
    outcome: str
    reason: str | None = None
    seconds: float = 0.0
    host: str | None = None
    model: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    """Dollars: spent on a miss, or saved by a hit. None if the price is not known, or not yet."""
    group: str = ""
    """The same for all draws of one request, and for the requests that the run's rules make alike."""
    scope: str | None = None
    """What its sample is for, where that is part of its key."""
    caller: str | None = None
    """Names the task or thread that made it, so that a rerun gives that one the same draw."""
    served_model: str | None = None
    own_key: str | None = None
    """The key that the run gave the call, where an earlier run's entry under another key answered it."""
    reply: str | None = None
    """The hash of the reply that the program got. Records from before there were hashes name only the key."""
    request: KeptRequest | None = None
    """Only for a call whose request no entry holds."""
    cause: Mapping[str, Any] | None = None
    """Why it missed, as that was told when the run ended. It is an `Explanation` as JSON."""
    recorded: Reply | None = None
    """For a step of a harnessr recording, what that says of the reply."""

    @property
    def ref(self) -> ReplyRef:
        return ReplyRef(self.key, self.reply or "")

    @property
    def asked_key(self) -> str:
        """The key under which a rerun asks for it."""
        return self.own_key or self.key

    @property
    def ended(self) -> float:
        return self.time + self.seconds

    @property
    def identity(self) -> tuple[float, str, int]:
        """Tells a call that was recorded twice from two calls. No two calls of one process have the same time."""
        return self.time, self.key, self.draw

    @property
    def has_entry(self) -> bool:
        return self.outcome in (HIT, KEPT) or (self.outcome == MISS and self.reason is None)

    @property
    def is_paid(self) -> bool:
        """Whether the provider may charge for it. None does for an error."""
        return self.outcome in (MISS, UNCACHED) and self.reason not in ("offline", "error-status", "upstream-failed")

    def priced(self) -> Self:
        if self.cost is not None or not (self.usage and self.model):
            return self
        dollars = prices.cost(self.host, self.model, self.usage)
        return self if dollars is None else replace(self, cost=float(dollars))

    def to_json(self) -> dict[str, Any]:
        """Without its request and its cause, which are saved apart so that a purge can delete them."""
        usage = self.usage and {name: count for name, count in asdict(self.usage).items() if isinstance(count, int)}
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _SAVED_APART}
        made = plain | {"time": wire.iso_time(self.time), "usage": usage}
        return {name: value for name, value in made.items() if value is not None or name == "cost"}

    @classmethod
    def from_json(cls, value: object) -> Self:
        body = Node(value)
        if body["outcome"].text not in OUTCOMES or not (body["key"].text == "" or keys.is_key(body["key"].text)):
            raise BadInput(f"A call needs a `key`, and an `outcome` that is one of {', '.join(OUTCOMES)}.")
        usage = Usage.from_mapping(
            {name: Node(count).count for name, count in body["usage"].mapping.items()} | {"cost": None}
        )
        return cls(
            time=wire.parse_time(body["time"].text),
            key=body["key"].text,
            draw=body["draw"].count or 0,
            outcome=body["outcome"].text,
            reason=_label(body["reason"]),
            seconds=wire.amount(body.mapping, "seconds") or 0.0,
            host=_label(body["host"]),
            model=_label(body["model"]),
            usage=replace(usage, provenance=None) if usage.total is not None else None,
            cost=wire.amount(body.mapping, "cost"),
            group=_label(body["group"]) or "",
            scope=_label(body["scope"]),
            caller=_label(body["caller"]),
            served_model=_label(body["served_model"]),
            own_key=body["own_key"].text if keys.is_key(body["own_key"].text) else None,
            reply=body["reply"].text if _IS_HASH(body["reply"].text) else None,
            request=wire.request_from_json(body["request"].mapping or None),
            cause=body["cause"].mapping or None,
        )


@dataclass(frozen=True, slots=True)
class Totals:
    """`spent` and `saved` leave out the `unpriced` calls, and are None if those are all that there are."""

    calls: int = 0
    hits: int = 0
    misses: int = 0
    uncached: int = 0
    spent: float | None = 0.0
    saved: float | None = 0.0
    unpriced: int = 0
    repeats: int = 0
    """Calls that were not the first of their group."""
    borrowed: int = 0
    """Hits on an entry under another key than the call's own."""
    kept: int = 0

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
        return cls(sum(outcomes), *outcomes, *money, *reuse, counts[KEPT])

    @property
    def hit_rate(self) -> float | None:
        """As a cache's counters have it: a call that got an error was looked up too, and was not found."""
        return hit_rate(self.hits, self.misses + self.uncached)

    @classmethod
    def from_json(cls, body: Node) -> Self:
        calls, hits, misses, uncached = (body[name].count or 0 for name in ("calls", "hits", "misses", "uncached"))
        money = wire.amount(body.mapping, "spent"), wire.amount(body.mapping, "saved")
        rest = (body[name].count or 0 for name in ("unpriced", "repeats", "borrowed", "kept"))
        return cls(calls, hits, misses, uncached, *money, *rest)


@dataclass(frozen=True, slots=True)
class RunHeader:
    """`source` is `command`, `python`, `proxy` or `recording`."""

    id: str
    started: float
    name: str | None = None
    command: Sequence[str] = ()
    source: str = "command"
    flags: RunFlags = field(default_factory=RunFlags)
    updated: float = 0.0
    ended: float | None = None
    exit_status: int | None = None
    totals: Totals = Totals()
    key_variables: Sequence[str] = ()
    """The names of the providers' keys that its environment had."""
    provenance: Provenance = field(default_factory=Provenance)
    process: str | None = None
    """Names its process until it ends, so that on the same machine a kill is known at once."""
    key_version: int = 1
    """From 2 on, keys may cover a scope, a model's weights and a conversation's history, and never cover rules."""
    weights: Mapping[str, str] = field(default_factory=dict)
    """By a self-hosted server and a model's name, what the server said that it serves."""
    hosts: Sequence[str] = ()
    """Those that it sent model calls to."""
    reached: Sequence[str] = ()
    """The hosts that were sent something that is not cached."""
    refused: Sequence[str] = ()
    cloud_project: str | None = None
    """The project in its calls to Vertex, which a replay with no credentials must name too."""
    was_signalled: bool = False
    """Whether it was told to stop, as by Ctrl-C. A program may then still exit with 0."""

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

    def is_within(self, other: "RunHeader | None") -> bool:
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
        times = {name: wire.iso_time(getattr(self, name)) for name in ("started", "ended", "updated")}
        facts = {"id": self.id, "name": self.name, "command": list(self.command), **times}
        rest: dict[str, Any] = {
            "state": self.state,
            "source": self.source,
            "flags": self.flags.to_json(),
        }
        rest["key_variables"] = list(self.key_variables)
        rest |= {"key_version": self.key_version, "weights": dict(self.weights), "hosts": list(self.hosts)}
        rest |= {"replicate": self.flags.replicate or None, "was_signalled": self.was_signalled}
        rest |= {"reached": list(self.reached), "refused": list(self.refused)}
        rest |= {"cloud_project": self.cloud_project} if self.cloud_project else {}
        return {**facts, "exit_status": self.exit_status, **asdict(self.totals), **rest, **self.provenance.to_json()}

    def to_stored_json(self) -> dict[str, Any]:
        """Without the state, which depends on when it is read."""
        unknown = [name for name, value in self.provenance.to_json().items() if value in (None, [])]
        made = {name: value for name, value in self.to_json().items() if name not in ("state", "replicate", *unknown)}
        return made | ({"process": self.process} if self.process and self.ended is None else {})

    @classmethod
    def from_json(cls, run_id: str, value: object) -> Self:
        body, status = Node(value), Node(value)["exit_status"].value
        if not _IS_ID(run_id):
            raise BadInput(f"{run_id!r:.80} is not a run's id.")
        started = wire.parse_time(body["started"].text)
        return cls(
            id=run_id,
            started=started,
            name=_label(body["name"]),
            command=[each.text for each in body["command"]],
            source=_label(body["source"]) or "command",
            flags=RunFlags.from_json(body["flags"]),
            updated=wire.parse_time(body["updated"].text) if body["updated"] else started,
            ended=wire.parse_time(body["ended"].text) if body["ended"] else None,
            exit_status=status if type(status) is int and abs(status) < 2**32 else None,
            totals=Totals.from_json(body),
            key_variables=[each.text for each in body["key_variables"]],
            provenance=Provenance.from_json(body),
            process=_label(body["process"]),
            key_version=body["key_version"].count or 1,
            weights={name: Node(value).text for name, value in body["weights"].mapping.items()},
            hosts=[each.text[:MAX_NAME] for each in body["hosts"]],
            reached=[each.text[:MAX_NAME] for each in body["reached"]],
            refused=[each.text[:MAX_NAME] for each in body["refused"]],
            cloud_project=_label(body["cloud_project"]),
            was_signalled=body["was_signalled"].value is True,
        )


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

    @property
    def answered(self) -> list[RunCall]:
        """The calls whose replies it was served or stored."""
        return [call for call in self.calls if call.has_entry and call.key]

    @property
    def model_calls(self) -> list[RunCall]:
        """Those of the answered calls that a model replied to."""
        return [call for call in self.answered if call.outcome != KEPT]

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


def _label(value: Node) -> str | None:
    return value.text[:MAX_NAME] or None


def _sum(costs: Sequence[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 10) if known or not costs else None
