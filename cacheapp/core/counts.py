"""The counters of a cache: look-ups, writes, and the tokens that hits have saved."""

from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from string import digits
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from cacheapp.core.jsontypes import MAX_LABEL
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import BILLED_COUNTS, Entry, Usage

COUNTERS = ("hits", "misses", "writes", "legacy_hits")
_BILLED = ("input", "cached_input", "output", *BILLED_COUNTS)
SAVING_COUNTERS = ("hits", *_BILLED, "nanodollars")
MAX_COUNT = 10**12
MAX_MODELS, MAX_PRICE_TIERS = 200, 1_000
"""In one set of counts, savings are kept for so many price tiers. Hits beyond them are still counted."""

_Total = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
PAID = "paid"


_BAND, _SHORT = 8_000, 32_000
_billed_in = attrgetter(*_BILLED)


class PriceTier(NamedTuple):
    """What calls have in common whose tokens cost the same, and so can be added up before they are priced."""

    model: str
    host: str = ""
    band: str = ""
    """`paid` if the cost was reported. Otherwise the service tier, and a long prompt's length, rounded up."""

    @classmethod
    def of(cls, model: str | None, host: str | None, usage: Usage) -> "PriceTier":
        # A batch's count is that of all its prompts together.
        length = 0 if usage.tier == "batch" else -(-(usage.input or 0) // _BAND) * _BAND
        band = PAID if usage.cost is not None else f"{usage.tier or ''}{length if length > _SHORT else ''}"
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
class Saving:
    """The tokens that were not asked for in one price tier, and their cost where providers reported it."""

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

    def count(self, usage: Usage) -> "Saving":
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
    saved: dict[str, Saving] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.hits or self.misses or self.writes or self.legacy_hits)

    def count(self, event: CacheEvent) -> None:
        if event.outcome in (Outcome.HIT, Outcome.MISS):
            self.count_lookup(event.entry, event.host)
        else:
            self.writes += event.wrote

    def count_lookup(self, found: Entry | None, host: str | None = None) -> None:
        if found is None:
            self.misses += 1
            return
        self.hits += 1
        self.legacy_hits += found.legacy
        usage = found.reply.usage
        if usage.total is not None:
            price_tier = PriceTier.of(found.reply.model, host or (found.request.host if found.request else None), usage)
            if saving := self._saving(price_tier.name):
                saving.count(usage)

    def add(self, other: "Counts", sign: int = 1) -> None:
        _add(self, other, COUNTERS, sign)
        for model, theirs in other.saved.items():
            if saving := self._saving(model):
                _add(saving, theirs, SAVING_COUNTERS, sign)

    def since(self, earlier: "Counts") -> "Counts":
        """What running totals have gained. If any has fallen they were reset, and all of it is new."""
        gain = Counts()
        gain.add(self)
        if all(getattr(self, name) >= getattr(earlier, name) for name in COUNTERS):
            gain.add(earlier, -1)
        gain.saved = {model: saving for model, saving in gain.saved.items() if saving.hits}
        return gain

    def totals(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def __post_init__(self) -> None:
        """A report may be a stranger's."""
        known = ((name[: 3 * MAX_LABEL], each) for name, each in self.saved.items() if name.isprintable())
        self.saved = dict(islice(known, MAX_PRICE_TIERS))

    def _saving(self, model: str) -> Saving | None:
        if model not in self.saved and len(self.saved) < MAX_PRICE_TIERS:
            self.saved[model] = Saving()
        return self.saved.get(model)


def hit_rate(hits: int, misses: int) -> float | None:
    """The share of look-ups that hit. With no look-ups it is None, which is not the same as 0."""
    return hits / (hits + misses) if hits + misses else None


def _add(target: object, source: object, names: tuple[str, ...], sign: int) -> None:
    for name in names:
        setattr(target, name, max(0, getattr(target, name) + sign * getattr(source, name)))
