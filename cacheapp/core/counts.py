"""The counters of a cache: look-ups, writes, and the tokens that hits have saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from cacheapp.core.errors import BadInput
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry
from cacheapp.core.wire import whole_number

COUNTERS = ("hits", "misses", "writes", "legacy_hits")
SAVING_COUNTERS = ("hits", "input", "cached_input", "output")

MAX_COUNT = 10**12
MAX_MODELS = 200
"""Savings are kept for this many models in one set of counts; hits on others are still counted."""

MAX_LABEL = 200


@dataclass(slots=True)
class Saving:
    """The tokens that one model was not asked for."""

    hits: int = 0
    input: int = 0
    cached_input: int = 0
    output: int = 0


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
            self.count_lookup(event.entry)
        else:
            self.writes += event.wrote

    def count_lookup(self, found: Entry | None) -> None:
        if found is None:
            self.misses += 1
            return
        self.hits += 1
        self.legacy_hits += found.legacy
        usage = found.reply.usage
        if usage.total is not None and (saving := self._saving(found.reply.model or "")):
            saving.hits += 1
            saving.input += usage.input or 0
            saving.cached_input += usage.cached_input or 0
            saving.output += usage.output or 0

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
            if isinstance(numbers, dict) and model.isprintable() and len(counts.saved) < MAX_MODELS:
                counts.saved[model[:MAX_LABEL]] = Saving(**_numbers(numbers, SAVING_COUNTERS))
        return counts

    def _saving(self, model: str) -> Saving | None:
        model = model[:MAX_LABEL]
        if model not in self.saved and len(self.saved) < MAX_MODELS:
            self.saved[model] = Saving()
        return self.saved.get(model)


def hit_rate(hits: int, misses: int) -> float | None:
    """The share of look-ups that hit. With no look-ups it is None, which is not the same as 0."""
    return hits / (hits + misses) if hits + misses else None


def _add(target: object, source: object, names: tuple[str, ...], sign: int) -> None:
    for name in names:
        setattr(target, name, max(0, getattr(target, name) + sign * getattr(source, name)))


def _numbers(body: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: whole_number(body, name, MAX_COUNT) or 0 for name in names}
