"""Two runs side by side: the same question, and the answer that each got."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from cacheapp.core import conversation
from cacheapp.core.reply import Entry, spelled_out
from cacheapp.runs.record import RunRecord
from cacheapp.runs.similar import stable_hash
from cacheapp.stores.base import Store


class RunSide(NamedTuple):
    store: Store
    record: RunRecord
    prompt_of: Callable[[Entry], Any]


class Pair(NamedTuple):
    """The keys of the two answers. One is blank where only the other run asked the question."""

    a: str
    b: str


@dataclass(slots=True)
class RunComparison:
    different: list[Pair] = field(default_factory=list)
    only_a: list[Pair] = field(default_factory=list)
    only_b: list[Pair] = field(default_factory=list)
    same: list[Pair] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


class _Answer(NamedTuple):
    key: str
    question: int | None
    text: int


def compare_runs(a: RunSide, b: RunSide) -> RunComparison:
    """Pair the calls that have one key, and then, in order, those that have one question."""
    result = RunComparison()
    first, second = _answers(a, "first", result), _answers(b, "second", result)
    for match_on in map(attrgetter, ("key", "question")):
        waiting: dict[object, deque[int]] = defaultdict(deque)
        for place, answer in second.items():
            waiting[match_on(answer)].append(place)
        for place, answer in list(first.items()):
            if match_on(answer) is not None and (places := waiting[match_on(answer)]):
                other = second.pop(places.popleft())
                (result.same if first.pop(place).text == other.text else result.different).append(
                    Pair(answer.key, other.key)
                )
    result.only_a = [Pair(answer.key, "") for answer in first.values()]
    result.only_b = [Pair("", answer.key) for answer in second.values()]
    return result


def question_of(prompt_of: Callable[[Entry], Any], entry: Entry) -> str:
    return conversation.question(conversation.read(prompt_of(entry)))


def _answers(side: RunSide, which: str, result: RunComparison) -> dict[int, _Answer]:
    found, gone = {}, 0
    for place, call in enumerate(call for call in side.record.calls if call.has_entry):
        if entry := side.store.find(call.key) if call.key else None:
            question = question_of(side.prompt_of, entry)
            found[place] = _Answer(
                call.key, stable_hash(question) if question else None, stable_hash(spelled_out(entry))
            )
        else:
            gone += 1
    if gone:
        result.unread.append(f"The entries of {gone:,} of the {which} run's calls are no longer in the cache.")
    return found
