"""The counters of a cache: look-ups, writes, and the tokens that hits have saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from cacheapp.core.errors import BadInput
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry, Usage
from cacheapp.core.wire import whole_number

COUNTERS = ("hits", "misses", "writes", "legacy_hits")
SAVING_COUNTERS = ("hits", "input", "cached_input", "output", "cache_write", "cache_write_1h", "nanodollars")

MAX_COUNT = 10**12
MAX_MODELS, MAX_TARIFFS = 200, 1_000
"""In one set of counts, savings are kept for so many tariffs. Hits beyond them are still counted."""

MAX_LABEL = 200
PAID = "paid"


_BAND, _SHORT = 8_000, 32_000


class Tariff(NamedTuple):
    """What calls have in common whose tokens cost the same, and so can be added up before they are priced."""

    model: str
    host: str = ""
    band: str = ""
    """For a long prompt its length, rounded up to where a price list may step; or `paid` if the cost was reported."""

    @classmethod
    def of(cls, model: str | None, host: str | None, usage: Usage) -> "Tariff":
        length = -(-(usage.input or 0) // _BAND) * _BAND
        band = PAID if usage.cost is not None else str(length) if length > _SHORT else ""
        return cls((model or "")[:MAX_LABEL], (host or "")[:MAX_LABEL], band)

    @classmethod
    def parse(cls, name: str) -> "Tariff":
        return cls(*parts) if len(parts := name.rsplit("|", 2)) == 3 else cls(name)

    @property
    def name(self) -> str:
        return "|".join(self) if self.host or self.band or "|" in self.model else self.model


@dataclass(slots=True)
class Saving:
    """The tokens that were not asked for at one tariff, and their cost where providers reported it."""

    hits: int = 0
    input: int = 0
    cached_input: int = 0
    output: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    nanodollars: int = 0

    def count(self, usage: Usage) -> "Saving":
        self.hits += 1
        self.input += usage.input or 0
        self.cached_input += usage.cached_input or 0
        self.output += usage.output or 0
        self.cache_write += usage.cache_write or 0
        self.cache_write_1h += usage.cache_write_1h or 0
        self.nanodollars += round((usage.cost or 0) * 1e9)
        return self


@dataclass(slots=True)
class Counts:
    hits: int = 0
    misses: int = 0
    writes: int = 0
    legacy_hits: int = 0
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
            tariff = Tariff.of(found.reply.model, host or (found.request.host if found.request else None), usage)
            if saving := self._saving(tariff.name):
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

    def totals(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in COUNTERS}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, body: object) -> "Counts":
        """Read a usage report. A missing counter is 0 and other fields are ignored."""
        if not isinstance(body, dict):
            raise BadInput("A usage report must be a JSON object.")
        counts = cls(**_numbers(body, COUNTERS))
        saved = body.get("saved")
        for model, numbers in saved.items() if isinstance(saved, dict) else ():
            if isinstance(numbers, dict) and model.isprintable() and len(counts.saved) < MAX_TARIFFS:
                counts.saved[model[: 3 * MAX_LABEL]] = Saving(**_numbers(numbers, SAVING_COUNTERS))
        return counts

    def _saving(self, model: str) -> Saving | None:
        if model not in self.saved and len(self.saved) < MAX_TARIFFS:
            self.saved[model] = Saving()
        return self.saved.get(model)


def hit_rate(hits: int, misses: int) -> float | None:
    """The share of look-ups that hit. With no look-ups it is None, which is not the same as 0."""
    return hits / (hits + misses) if hits + misses else None


def _add(target: object, source: object, names: tuple[str, ...], sign: int) -> None:
    for name in names:
        setattr(target, name, max(0, getattr(target, name) + sign * getattr(source, name)))


def _numbers(body: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {
        name: whole_number(body, name, 1000 * MAX_COUNT if name == "nanodollars" else MAX_COUNT) or 0 for name in names
    }
