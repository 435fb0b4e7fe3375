"""Why one call missed, and the causes that a run's misses have in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from cacheapp.core import jsontypes
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import about
from cacheapp.core.wording import counted
from cacheapp.runs.differences import Difference
from cacheapp.runs.record import MISS, RunCall, RunRecord

CHANGED, NEW_DRAW, REMOVED, NOT_STORED, NEW = "changed", "new-draw", "removed", "not-stored", "new"


@dataclass(frozen=True, slots=True)
class Explanation:
    """`message` is the same for all misses with one cause. `flag` would make this one hit."""

    key: str
    reason: Annotated[str, about("changed, new-draw, removed, not-stored or new")]
    message: str = ""
    nearest: Annotated[str | None, about("The key of the most similar kept request.")] = None
    differences: Sequence[Difference] = ()
    flag: str | None = None
    follows: Annotated[str | None, about("The earlier miss that it followed from, as in an agent's loop.")] = None

    @property
    def line(self) -> str:
        return f"{self.message}{f'. To make it hit, add {self.flag}' if self.flag else ''}"

    def to_json(self) -> dict[str, Any]:
        """An entry from elsewhere may hold a secret that was not blanked when it was stored."""
        return jsontypes.dump(replace(self, differences=[each.blanked() for each in self.differences]))


@dataclass(slots=True)
class Cause:
    """The misses that have one cause, and those that followed from them."""

    misses: list[Explanation] = field(default_factory=list)
    followed: list[Explanation] = field(default_factory=list)

    @property
    def first(self) -> Explanation:
        return self.misses[0]

    @property
    def count(self) -> int:
        return len(self.misses) + len(self.followed)

    def describe(self) -> str:
        first = self.first
        text = f"{counted(len(self.misses), 'miss', 'misses')}: {first.message}"
        if self.followed:
            text += f". {len(self.followed):,} more followed from {'them' if self.misses[1:] else 'it'}"
        return f"{text}. To make {'them' if self.count > 1 else 'it'} hit, add {first.flag}" if first.flag else text


def causes(explanations: Sequence[Explanation]) -> list[Cause]:
    """Group misses by cause, in the order of the first of each."""
    by_message: dict[str, Cause] = {}
    by_key: dict[str | None, Cause] = {}
    for each in explanations:
        if cause := by_key.get(each.follows):
            cause.followed.append(each)
        else:
            by_key[each.key] = cause = by_message.setdefault(each.message, Cause())
            cause.misses.append(each)
    return list(by_message.values())


def report(record: RunRecord, explanations: Iterable[Explanation]) -> dict[str, Any]:
    """A run and its explanations, as `why --json`, `run --report` and REST give them."""
    told = (each.to_json() for each in explanations)
    return record.header.to_json() | {
        "explanations": [*map(without_text, told)] if record.header.flags.no_prompts else [*told]
    }


def without_text(cause: Mapping[str, Any]) -> dict[str, Any]:
    """An explanation's JSON for a place that keeps no prompts. It names the fields that differ, and quotes none."""
    paths = [f"`{each['path'].text}`" for each in Node(dict(cause))["differences"]]
    if not paths:
        return dict(cause)
    return {**cause, "differences": [], "message": f"{', '.join(paths[:3])} {'differ' if paths[1:] else 'differs'}"}


def without_quotes(call: RunCall) -> RunCall:
    """The call, with a cause that quotes no prompt."""
    return replace(call, cause=without_text(call.cause)) if call.cause else call


def with_causes(record: RunRecord, explanations: Iterable[Explanation]) -> list[RunCall]:
    """The misses that had no saved cause, with theirs. `explanations` are in order, and may end early."""
    misses = (call for call in record.calls if call.outcome == MISS)
    new = ((call, told.to_json()) for call, told in zip(misses, explanations, strict=False) if not call.cause)
    keeps_text = not record.header.flags.no_prompts
    return [replace(call, cause=cause if keeps_text else without_text(cause)) for call, cause in new]
