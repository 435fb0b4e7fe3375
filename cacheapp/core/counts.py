"""The counters of a cache: look-ups, writes, and the tokens that were saved and spent."""

from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from string import digits
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from cacheapp.core.jsontypes import MAX_LABEL
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import BILLED_COUNTS, Entry, Reply, Usage

COUNTERS = ("hits", "misses", "writes", "legacy_hits")
_BILLED = ("input", "cached_input", "output", *BILLED_COUNTS)
TOKEN_COUNTERS = ("hits", *_BILLED, "nanodollars")
MAX_COUNT = 10**12
MAX_MODELS, MAX_PRICE_TIERS = 200, 1_000
"""In one set of counts, savings are kept for so many price tiers. Hits beyond them are still counted."""

_Total = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
PAID, UNREPORTED = "paid", "unreported"


_BAND, _SHORT = 8_000, 32_000
_billed_in = attrgetter(*_BILLED)


class PriceTier(NamedTuple):
    """What calls have in common whose tokens cost the same, and so can be added up before they are priced."""

    model: str
    host: str = ""
    band: str = ""
    """The service tier and a long prompt's length, or `paid` for a reported cost, or `unreported` for no counts."""

    @classmethod
    def of(cls, model: str | None, host: str | None, usage: Usage) -> "PriceTier":
        # A batch's count is that of all its prompts together.
        length = 0 if usage.tier == "batch" else -(-(usage.input or 0) // _BAND) * _BAND
        band = PAID if usage.cost is not None else f"{usage.tier or ''}{length if length > _SHORT else ''}"
        band = UNREPORTED if usage.total is None else band
        return cls((model or "")[:MAX_LABEL], (host or "")[:MAX_LABEL], band)

    @property
    def service_tier(self) -> str:
        return self.band.rstrip(digits)

    @property
    def prompt_tokens(self) -> int:
        """A length that has this tier's price."""
        return max(1, int(self.band.removeprefix(self.service_tier)[:12] or 1000))

    @classmethod
    def parse(cls, name: str) -> "PriceTier":
        return cls(*parts) if len(parts := name.rsplit("|", 2)) == 3 else cls(name)

    @property
    def name(self) -> str:
        return "|".join(self) if self.host or self.band or "|" in self.model else self.model


@dataclass(slots=True)
class BilledTokens:
    """The tokens of some calls in one price tier, and their cost where providers reported it. `hits` counts them."""

    hits: _Total = 0
    input: _Total = 0
    cached_input: _Total = 0
    output: _Total = 0
    cache_write: _Total = 0
    cache_write_1h: _Total = 0
    input_audio: _Total = 0
    input_image: _Total = 0
    output_audio: _Total = 0
    output_image: _Total = 0
    web_searches: _Total = 0
    nanodollars: Annotated[int, Meta(ge=0, le=1000 * MAX_COUNT)] = 0

    def count(self, usage: Usage) -> "BilledTokens":
        self.hits += 1
        for name, amount in zip(_BILLED, _billed_in(usage), strict=True):
            if amount:
                setattr(self, name, getattr(self, name) + amount)
        self.nanodollars += round((usage.cost or 0) * 1e9)
        return self


@dataclass(slots=True)
class Counts:
    """Running totals. As JSON they are a usage report, such as the row of R's `hr_cache_stats()`."""

    hits: _Total = 0
    misses: _Total = 0
    writes: _Total = 0
    legacy_hits: _Total = 0
    saved: dict[str, BilledTokens] = field(default_factory=dict)
    spent: dict[str, BilledTokens] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.hits or self.misses or self.writes or self.legacy_hits or self.spent)

    def count(self, event: CacheEvent) -> None:
        if event.outcome in (Outcome.HIT, Outcome.MISS):
            self.count_lookup(event.entry, event.host)
        elif event.outcome is Outcome.PAID and event.entry:
            _count(self.spent, event.entry.reply, event.host)
        else:
            self.writes += event.wrote

    def count_lookup(self, found: Entry | None, host: str | None = None) -> None:
        if found is None:
            self.misses += 1
            return
        self.hits += 1
        self.legacy_hits += found.legacy
        if found.reply.usage.total is not None:
            _count(self.saved, found.reply, host or (found.request.host if found.request else None))

    def add(self, other: "Counts", sign: int = 1) -> None:
        _add(self, other, COUNTERS, sign)
        for ours, others in ((self.saved, other.saved), (self.spent, other.spent)):
            for tier, theirs in others.items():
                if tokens := _tokens_in(ours, tier):
                    _add(tokens, theirs, TOKEN_COUNTERS, sign)

    def since(self, earlier: "Counts") -> "Counts":
        """What running totals have gained. If any has fallen they were reset, and all of it is new."""
        gain = Counts()
        gain.add(self)
        if all(getattr(self, name) >= getattr(earlier, name) for name in COUNTERS):
            gain.add(earlier, -1)
        gain.saved, gain.spent = (
            {tier: one for tier, one in each.items() if one.hits} for each in (gain.saved, gain.spent)
        )
        return gain

    def totals(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def __post_init__(self) -> None:
        """A report may be a stranger's."""
        self.saved, self.spent = _bounded(self.saved), _bounded(self.spent)


def _bounded(by_tier: dict[str, BilledTokens]) -> dict[str, BilledTokens]:
    known = ((name[: 3 * MAX_LABEL], each) for name, each in by_tier.items() if name.isprintable())
    return dict(islice(known, MAX_PRICE_TIERS))


def _count(by_tier: dict[str, BilledTokens], reply: Reply, host: str | None) -> None:
    if tokens := _tokens_in(by_tier, PriceTier.of(reply.model, host, reply.usage).name):
        tokens.count(reply.usage)


def _tokens_in(by_tier: dict[str, BilledTokens], tier: str) -> BilledTokens | None:
    if tier not in by_tier and len(by_tier) < MAX_PRICE_TIERS:
        by_tier[tier] = BilledTokens()
    return by_tier.get(tier)


def hit_rate(hits: int, misses: int) -> float | None:
    """The share of look-ups that hit. With no look-ups it is None, which is not the same as 0."""
    return hits / (hits + misses) if hits + misses else None


def _add(target: object, source: object, names: tuple[str, ...], sign: int) -> None:
    for name in names:
        setattr(target, name, max(0, getattr(target, name) + sign * getattr(source, name)))
