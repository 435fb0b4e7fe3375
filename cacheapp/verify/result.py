"""What a check found, as JSON and in plain words."""

import random
import re
import statistics
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from cacheapp import providers
from cacheapp.core import conversation, jsontext, secrets, storing
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry, Reply, reply_as_text
from cacheapp.core.wording import counted
from cacheapp.providers import embeddings
from cacheapp.verify import statistic
from cacheapp.verify.asking import Answers
from cacheapp.verify.plan import REPEATS, Plan
from cacheapp.verify.questions import SKIPS, Question
from cacheapp.verify.statistic import ALPHA, FEWEST, Content

CAVEAT = (
    "This is a spot check. A few forged replies among many can pass, and so can small edits within a "
    "reply. Skipped entries are not checked, and a retired model cannot be asked."
)
_SHOWN_CHARACTERS, _SHOWN_ERRORS = 4_000, 3
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s]")


@dataclass(frozen=True, slots=True)
class CheckedEntry:
    key: str
    reply: str
    """The stored reply's hash."""
    model: str | None
    question: str
    stored: str
    new: list[str]
    distance: float
    """From 0 to 1: how far the stored reply is from the new ones, on average."""
    usual_distance: float
    """How far the new ones are from each other."""


@dataclass(frozen=True, slots=True)
class Result:
    verdict: Literal["consistent", "differs", "too-few"]
    p: float | None
    checked: int
    skipped: dict[str, int]
    """By reason, of the entries that were examined."""
    entries: list[CheckedEntry]
    """The least likely first."""
    total: int
    examined: int
    notes: list[str] = field(default_factory=list)

    @property
    def meaning(self) -> str:
        replies = f"{self.checked:,} of {counted(self.total, 'stored reply', 'stored replies')}"
        if self.p is None:
            return f"The test needs {FEWEST} replies that can be asked again. With fewer it shows nothing either way."
        p = "p < 0.0001" if self.p < 0.0001 else f"p = {self.p:.2g}"
        if self.verdict == "consistent":
            return f"Checked {replies}. They do not stand out from the model's new replies ({p})."
        return (
            f"Checked {replies}. They stand out from the model's new replies ({p}). Either some were forged or "
            "edited, or the model or its server has changed since they were stored."
        )

    @property
    def skips(self) -> list[str]:
        return describe_skips(self.skipped)


def describe_skips(skipped: Mapping[str, int]) -> list[str]:
    return [f"{count:,} {reason}: {SKIPS.get(reason, reason)}." for reason, count in skipped.items()]


def judge(plan: Plan, asked: list[Answers], stopped: str | None = None) -> Result:
    skipped, entries, altered = Counter(plan.skipped), [], 0
    compared: list[list[Content]] = []
    repeatable: set[int] = set()
    for answers in asked:
        # The stored replies may have been chosen for being whole, so the new ones must be too.
        replies = [each for each in answers.replies if plan.keeps_cut_off or storing.is_storable(each)]
        if len(replies) < REPEATS - 1:
            skipped[answers.skip or ("stopped" if len(answers.replies) < REPEATS else "cut-off")] += 1
            continue
        stored = _as_served(answers.question)
        if answers.question.is_repeatable:
            repeatable.add(len(compared))
        compared.append(contents := list(map(content_of, [stored or Reply(), *replies])))
        distance, usual = statistic.remoteness(contents)[0], statistics.fmean(statistic.remoteness(contents[1:]))
        entries.append(_checked(answers.question.entry, replies, *((distance, usual) if stored else (1, 0))))
        altered += stored is None
    p = statistic.p_value(compared, random.Random(), repeatable) if len(compared) >= FEWEST else None
    p = 0.0 if altered else p
    entries.sort(key=lambda each: each.usual_distance - each.distance)
    return Result(
        verdict="too-few" if p is None else "differs" if p <= ALPHA else "consistent",
        p=p,
        checked=len(entries),
        skipped=dict(skipped.most_common()),
        entries=entries,
        total=plan.total,
        examined=plan.examined,
        notes=[
            *filter(None, [stopped]),
            *[f"In {counted(altered)}, the HTTP body cannot be read as a reply to the request."] * bool(altered),
            *_notes(plan, asked),
        ],
    )


def _as_served(question: Question) -> Reply | None:
    """The stored reply as the program's SDK would read its body. None if people would be shown something else."""
    shown = question.entry.reply
    with suppress(BadInput):
        if shown.raw and shown.raw.api == question.call.api.name:
            served = replace(providers.read(shown.raw), raw=shown.raw)
            return served if served.text == shown.text else None
    return None


def content_of(reply: Reply) -> Content:
    if reply.raw and reply.parts.embedding_sizes:
        return Content(vectors=list(embeddings.vectors(providers.plain_body(reply.raw))))
    calls = (f"{call.name} {_in_one_spelling(call.arguments)}" for call in reply.parts.tool_calls)
    return Content(_WORD.findall("\n".join([reply.text, *reply.parts.further_choices, *calls])))


def _in_one_spelling(arguments: str) -> str:
    with suppress(BadInput):
        return jsontext.dump(jsontext.parse(arguments))
    return arguments


def _checked(entry: Entry, new: list[Reply], distance: float, usual: float) -> CheckedEntry:
    question = conversation.question(conversation.read(entry.question()))
    texts = [_shown(reply_as_text(Entry(entry.key, each, as_seen=True))) for each in (entry.reply, *new)]
    model = entry.reply.model and _shown(entry.reply.model)
    distances = round(distance, 4), round(usual, 4)
    return CheckedEntry(entry.key, entry.reply_hash, model, _shown(question), texts[0], texts[1:], *distances)


def _shown(text: str) -> str:
    return secrets.mask(text[:_SHOWN_CHARACTERS]) + " [cut]" * (len(text) > _SHOWN_CHARACTERS)


def _notes(plan: Plan, asked: list[Answers]) -> list[str]:
    errors = Counter(each.error for each in asked if each.error).most_common(_SHOWN_ERRORS)
    notes = [f"{counted(count, 'request')} got {error}" for error, count in errors]
    pairs = ((each.question.entry.reply.served_model, new.served_model) for each in asked for new in each.replies)
    for was, now in sorted({(was, now) for was, now in pairs if was and now and was != now})[:_SHOWN_ERRORS]:
        notes.append(_shown(f"Requests that were answered by {was:.80} are now answered by {now:.80}."))
    if plan.examined < plan.total:
        notes.append(f"The skipped entries are counted among {plan.examined:,} that were drawn at random.")
    return notes
