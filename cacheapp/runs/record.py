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
from cacheapp.core.reply import KeptRequest, Usage
from cacheapp.providers import prices

HIT, MISS, UNCACHED = OUTCOMES = ("hit", "miss", "uncached")
"""An uncached call is one whose reply no cache would keep, such as an error."""
PASSED, REFUSED = "passed", "refused"
"""What became of a request to a model's host that is no model call."""
ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
MAX_NAME, MAX_CALLS = 200, 1_000_000
HEARTBEAT_SECONDS = 10

_IS_ID = re.compile(ID_PATTERN).fullmatch
_USER = re.compile(r"(?<![^/])[^/]*@").sub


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
    """The same for all draws of one request."""
    own_key: str | None = None
    """The key that the run gave the call, where an earlier run's entry under another key answered it."""
    request: KeptRequest | None = None
    """Only for a call whose request no entry holds."""

    @property
    def identity(self) -> tuple[float, str, int]:
        """Tells a call that was recorded twice from two calls. No two calls of one process have the same time."""
        return self.time, self.key, self.draw

    @property
    def has_entry(self) -> bool:
        return self.outcome == HIT or (self.outcome == MISS and self.reason is None)

    def priced(self) -> Self:
        if self.cost is not None or not (self.usage and self.model):
            return self
        dollars = prices.cost(self.host, self.model, self.usage)
        return self if dollars is None else replace(self, cost=float(dollars))

    def to_json(self) -> dict[str, Any]:
        """Without its request, which is saved apart so that a purge can delete it."""
        usage = self.usage and {name: count for name, count in asdict(self.usage).items() if isinstance(count, int)}
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "request"}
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
            own_key=body["own_key"].text if keys.is_key(body["own_key"].text) else None,
            request=wire.request_from_json(body["request"].mapping or None),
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

    @classmethod
    def of(cls, calls: Sequence[RunCall]) -> Self:
        """Add up calls that have been priced."""
        counts = Counter(call.outcome for call in calls)
        paid = [call.cost for call in calls if call.outcome == MISS and call.reason != "offline"]
        spared = [call.cost for call in calls if call.outcome == HIT]
        outcomes = counts[HIT], counts[MISS], counts[UNCACHED]
        return cls(len(calls), *outcomes, _sum(paid), _sum(spared), paid.count(None) + spared.count(None))

    @property
    def hit_rate(self) -> float | None:
        return hit_rate(self.hits, self.misses)

    def plus(self, other: "Totals") -> "Totals":
        spent = _sum([each.spent for each in (self, other) if each.spent != 0])
        saved = _sum([each.saved for each in (self, other) if each.saved != 0])
        counts = (getattr(self, name) + getattr(other, name) for name in ("calls", "hits", "misses", "uncached"))
        return replace(Totals(*counts), spent=spent, saved=saved, unpriced=self.unpriced + other.unpriced)

    @classmethod
    def from_json(cls, body: Node) -> Self:
        calls, hits, misses, uncached = (body[name].count or 0 for name in ("calls", "hits", "misses", "uncached"))
        money = wire.amount(body.mapping, "spent"), wire.amount(body.mapping, "saved")
        return cls(calls, hits, misses, uncached, *money, body["unpriced"].count or 0)


@dataclass(frozen=True, slots=True)
class RunFlags:
    offline: bool = False
    refresh: bool = False
    one_draw: bool = False
    no_prompts: bool = False
    host: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    mask: list[str] = field(default_factory=list)
    alias: Mapping[str, str] = field(default_factory=dict)

    def arguments(self) -> list[str]:
        """The flags of `cacheapp run` that give a rerun the same keys and draws."""
        values = {"host": self.host, "ignore": self.ignore, "mask": self.mask}
        values["alias"] = [f"{host}={name}" for host, name in self.alias.items()]
        return ["--one-draw"] * self.one_draw + [f"--{flag}={each}" for flag, given in values.items() for each in given]

    def without_secrets(self) -> Self:
        """As a record has them. A host may have been given as a URL with a password, and a mask may be a key."""
        alias = {_USER("", host): name for host, name in self.alias.items()}
        hosts, masks = [_USER("", host) for host in self.host], list(map(secrets.mask, self.mask))
        return replace(self, host=hosts, mask=masks, alias=alias)

    @classmethod
    def from_json(cls, body: Node) -> Self:
        switches: Any = (body[name].value is True for name in ("offline", "refresh", "one_draw", "no_prompts"))
        host, ignore, mask = ([each.text for each in body[name]] for name in ("host", "ignore", "mask"))
        alias = {host: Node(name).text for host, name in body["alias"].mapping.items()}
        return replace(cls(*switches), host=host, ignore=ignore, mask=mask, alias=alias)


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

    @property
    def state(self) -> str:
        """`ended`, `running`, `interrupted`, or `open` for a run on the proxy, which has no end."""
        if self.ended is not None:
            return "ended"
        if 0 <= time.time() - self.updated < 3 * HEARTBEAT_SECONDS:
            return "running"
        return "open" if self.source == "proxy" else "interrupted"

    @property
    def seconds(self) -> float:
        return max(0, (self.ended or self.updated) - self.started)

    def is_within(self, other: "RunHeader | None") -> bool:
        """Whether another copy of this run's record has all that this one has."""
        if other is None or other.ended:
            return other is not None and other.totals.calls >= self.totals.calls
        # Runs of one name on two proxies have one id and other calls, so a count alone says too little.
        is_level = abs(other.updated - self.updated) < 0.001 and other.totals.calls == self.totals.calls
        return is_level and not self.ended

    def rerun_command(self, cache: str, *, offline: bool = False) -> str | None:
        """The line that runs it again. None unless `cacheapp run` made it."""
        if self.source != "command" or not self.command:
            return None
        flags = ["--offline"] * offline + self.flags.arguments()
        return shlex.join(["cacheapp", "run", "--cache", cache, *flags, "--", *self.command])

    def to_json(self) -> dict[str, Any]:
        times = {name: wire.iso_time(getattr(self, name)) for name in ("started", "ended", "updated")}
        facts = {"id": self.id, "name": self.name, "command": list(self.command), **times}
        rest: dict[str, Any] = {
            "state": self.state,
            "source": self.source,
            "flags": asdict(self.flags.without_secrets()),
        }
        rest["key_variables"] = list(self.key_variables)
        return {**facts, "exit_status": self.exit_status, **asdict(self.totals), **rest}

    def to_stored_json(self) -> dict[str, Any]:
        """Without the state, which depends on when it is read."""
        return {name: value for name, value in self.to_json().items() if name != "state"}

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
        missing = max(0, header.totals.calls - len(ordered)) if header.ended else 0
        totals = replace(Totals.of(ordered), calls=len(ordered) + missing)
        return cls(replace(header, totals=totals, updated=updated), ordered, max(unread, missing))

    def require_whole(self) -> Self:
        """Refuse a damaged record, for work that must know all that the run used."""
        if self.unread:
            raise BadInput(f"The record of the run {self.header.id} is damaged, so what it used is not known.")
        return self

    def used_keys(self) -> list[str]:
        """The keys of the entries that it was served or stored, sorted."""
        return sorted({call.key for call in self.calls if call.has_entry and call.key})


def keys_to_keep(records: Iterable[RunRecord]) -> frozenset[str]:
    """The keys that some runs used. A record that cannot be read in full is refused, since it would let entries go."""
    return frozenset(key for record in records for key in record.require_whole().used_keys())


def _label(value: Node) -> str | None:
    return value.text[:MAX_NAME] or None


def _sum(costs: Sequence[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 10) if known or not costs else None
