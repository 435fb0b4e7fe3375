"""Draws the sample, and says what asking it again will cost."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from cacheapp.core import storing
from cacheapp.core.errors import BadInput
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry, Usage, reply_as_text
from cacheapp.core.wording import counted, dollars
from cacheapp.providers import estimates, prices
from cacheapp.providers.prices import OwnPrice
from cacheapp.runs.record import RunRecord
from cacheapp.runs.replies import reply_of
from cacheapp.stores.base import Store
from cacheapp.system import os_errors
from cacheapp.verify.destinations import Destination
from cacheapp.verify.questions import Question, Skipped, question_for

T = TypeVar("T")
SAMPLE, MOST_SAMPLED, REPEATS = 80, 1_000, 3
# Of a larger cache, so many entries are read, or more if the sample is not yet full.
_EXAMINED, _MOST_EXAMINED = 2_000, 20_000
_MOST_TEXT = 200 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Cost:
    likely: float
    high: float
    unpriced: int
    requests: int

    def describe(self) -> str:
        if self.unpriced == self.requests:
            return "Their price is not known."
        rest = f" That leaves out {counted(self.unpriced, 'request')} of unknown price." * bool(self.unpriced)
        high = dollars(max(self.high, self.likely))
        return f"That will cost about {dollars(self.likely)}, or up to {high} if the replies are long.{rest}"


@dataclass(slots=True)
class Plan:
    destination: Destination
    total: int = 0
    """The entries in the cache, or the replies of the run."""
    examined: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    questions: list[Question] = field(default_factory=list)
    keeps_cut_off: bool = False
    """Whether the cache holds replies that only a run would store, such as one that was cut off."""

    @property
    def calls(self) -> int:
        return REPEATS * len(self.questions)

    def cost(self, own: Mapping[str, OwnPrice]) -> Cost:
        """The likely cost goes by the stored replies, which are only a claim. The high one goes by the requests."""

        def priced(question: Question, usage: Usage) -> float | None:
            found = prices.cost(question.call.target.address, question.call.model or "", usage, own)
            return None if found is None else REPEATS * float(found)

        likely = [priced(each, _counts(estimates.likely(each.call, each.entry.reply))) for each in self.questions]
        high = [priced(each, estimates.at_most(each.call)) for each in self.questions]
        return Cost(sum(filter(None, likely)), sum(filter(None, high)), high.count(None), len(high))

    def describe(self, own: Mapping[str, OwnPrice]) -> str:
        hosts = ", ".join(sorted({each.call.target.address for each in self.questions}))
        models = ", ".join(sorted({f"{each.call.model or '(none)':.60}" for each in self.questions}))
        asks = f"It will ask {counted(len(self.questions), 'request')} {REPEATS} times each"
        return f"{asks}: {counted(self.calls, 'call')} to {models} at {hosts}. {self.cost(own).describe()}"


def make(
    store: Store,
    destination: Destination,
    chance: random.Random,
    size: int = SAMPLE,
    run: RunRecord | None = None,
    progress: Progress = no_progress,
) -> Plan:
    """`chance` must be the checker's own, so that whoever made the cache cannot know which replies are asked."""
    plan, held, repeatable = Plan(destination, keeps_cut_off=run is not None), 0, set[int]()
    with os_errors.translated(f"read {store.location}"):
        for entry in _of_run(store, run, plan, chance) if run else _of_cache(store, plan, chance):
            plan.examined += 1
            try:
                if entry is None:
                    raise Skipped("unusable")
                plan.keeps_cut_off |= not storing.is_storable(entry.reply)
                question = question_for(entry, destination)
                # One rounding would otherwise count once for each draw.
                said = hash((question.url, question.call.body, reply_as_text(entry)))
                if said in repeatable:
                    raise Skipped("repeat")
            except Skipped as skipped:
                plan.skipped[skipped.args[0]] += 1
            else:
                if len(plan.questions) < size:
                    plan.questions.append(question)
                    repeatable.update([said] * question.is_repeatable)
                    held += entry.length
            if held > _MOST_TEXT:
                raise BadInput(f"A sample of {size:,} of these entries is larger than 200 MiB. Choose a smaller one.")
            progress(plan.examined, min(plan.total, max(plan.examined, _EXAMINED)))
            if plan.examined >= _EXAMINED and len(plan.questions) == size:
                break
    return plan


def _of_cache(store: Store, plan: Plan, chance: random.Random) -> Iterable[Entry | None]:
    with store.reader() as reader:
        keys, plan.total = _shuffled(reader.all_keys(), chance)
    if store.format.is_native:
        return map(store.find, keys)
    # No other tool keeps an HTTP request.
    plan.examined = plan.skipped["no-request"] = plan.total
    return ()


def _of_run(store: Store, run: RunRecord, plan: Plan, chance: random.Random) -> Iterator[Entry | None]:
    calls, plan.total = _shuffled({call.ref: call for call in run.model_calls}.values(), chance)
    return (held.entry if (held := reply_of(store, call)) else None for call in calls)


def _shuffled(items: Iterable[T], chance: random.Random) -> tuple[list[T], int]:
    """As many random items as are ever examined, in random order, and how many there were."""
    chosen: list[T] = []
    count = 0
    for count, item in enumerate(items, 1):
        if count <= _MOST_EXAMINED:
            chosen.append(item)
        elif (place := chance.randrange(count)) < _MOST_EXAMINED:
            chosen[place] = item
    chance.shuffle(chosen)
    return chosen, count


def _counts(usage: Usage) -> Usage:
    """Without a cost or a discount that the cache claims."""
    return Usage(usage.input, usage.output)
