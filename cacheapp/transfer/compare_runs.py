"""Two runs side by side: the same conversation, and the answer that each got.

Calls are paired in steps, each of which allows for more change between the runs. A call stays unpaired where
two partners would do equally well.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cacheapp.core import conversation, textdiff
from cacheapp.core.conversation import REASONING, TOOL_CALL, Message
from cacheapp.core.reply import reply_as_text
from cacheapp.core.wording import counted
from cacheapp.runs.record import NO_HASHES, RunCall, RunRecord
from cacheapp.runs.replies import reply_of, unanswered
from cacheapp.stores.base import Store
from cacheapp.transfer.call_rows import prompt_of

_INSTRUCTIONS = ("system", "developer")
# Looking for a reworded template holds the text of the calls that are left, so it has limits.
_MOST_REWORDED, _LONGEST_TEXT, _SAMPLE = 5_000, 10_000, 30
_SHORTEST_QUOTE = 12
_WORD_START = re.compile(r"(?<!\S)\S|(?<=[\"'>:=(\[])\S").finditer


class RunSide(NamedTuple):
    store: Store
    record: RunRecord


class Pair(NamedTuple):
    """One of the two is None where a call has no partner."""

    a: RunCall | None
    b: RunCall | None


@dataclass(slots=True)
class RunComparison:
    different: list[Pair] = field(default_factory=list)
    only_a: list[Pair] = field(default_factory=list)
    only_b: list[Pair] = field(default_factory=list)
    same_text: list[Pair] = field(default_factory=list)
    """Two replies that read alike, and differ in an id, their reasoning or the like."""
    same: list[Pair] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Answer:
    """A call, with hashes of what it asked and got. Those of its conversation are None if that was not kept."""

    call: RunCall
    reply: str
    text: int
    whole: int | None = None
    without_instructions: int | None = None
    user_turns: int | None = None
    parent: "_Answer | None" = None
    """The call whose conversation and reply this one continues."""
    new_turns: int | None = None
    """What the user added after that reply."""
    partner: "_Answer | None" = None
    pair: int | None = None


_Signature = Callable[[_Answer], Hashable | None]


def compare_runs(a: RunSide, b: RunSide) -> RunComparison:
    result = RunComparison()
    first, second = _answers(a, "first", result), _answers(b, "second", result)
    _pair(first, second, lambda answer: answer.call.asked_key)
    _pair(first, second, lambda answer: answer.call.key)
    for signature in (lambda each: each.whole, lambda each: each.without_instructions, lambda each: each.user_turns):
        _pair_with_followers(first, second, signature)
    while _pair_reworded(a, b, first, second):
        pass
    for answer in first:
        if (other := answer.partner) is None:
            result.only_a.append(Pair(answer.call, None))
        else:
            alike = result.same if answer.reply == other.reply else result.same_text
            (alike if answer.text == other.text else result.different).append(Pair(answer.call, other.call))
    result.only_b = [Pair(None, answer.call) for answer in second if answer.partner is None]
    return result


def _answers(side: RunSide, which: str, result: RunComparison) -> list[_Answer]:
    found, continued = list[_Answer](), dict[int, _Answer | None]()
    for call in side.record.model_calls:
        if (held := reply_of(side.store, call)) is None:
            continue
        reply, turns = held.entry.reply, conversation.read(prompt_of(call, held.entry))
        found.append(answer := _Answer(call, held.entry.reply_hash, hash(reply_as_text(held.entry))))
        if not turns:
            continue
        answer.whole, answer.user_turns = _hash(turns), _hash_of_user(turns)
        answer.without_instructions = _hash(turn for turn in turns if turn.role not in _INSTRUCTIONS)
        # One reply may come back as several turns, as with the Responses API.
        end = max((place + 1 for place, turn in enumerate(turns) if turn.role == "assistant"), default=0)
        start = max((place + 1 for place, turn in enumerate(turns[:end]) if turn.role != "assistant"), default=0)
        parts = [part for turn in turns[start:end] for part in turn.parts if part.kind != REASONING]
        text = "".join(part.text for part in parts if part.kind != TOOL_CALL)
        tools = [part.name for part in parts if part.kind == TOOL_CALL]
        answer.parent = continued.get(hash((_hash(turns[:start]), text.strip(), *tools))) if end else None
        answer.new_turns = _hash_of_user(turns[end:])
        name = hash((answer.whole, reply.text.strip(), *(each.name for each in reply.parts.tool_calls)))
        continued[name] = None if name in continued else answer
    if gone := len(side.record.model_calls) - len(found):
        result.unread.append(f"The replies to {counted(gone, 'call')} of the {which} run are no longer in the cache.")
    if failed := len(unanswered(side.record)):
        result.unread.append(f"The {which} run has no reply to {counted(failed, 'call')}, which cannot be compared.")
    if not side.record.has_hashes:
        result.unread.append(f"The {which} run: {NO_HASHES}")
    return found


def _hash(turns: Iterable[Message]) -> int:
    return hash(tuple((turn.role, *(part for part in turn.parts if part.kind != REASONING)) for turn in turns))


def _hash_of_user(turns: Sequence[Message]) -> int:
    """Of what the user wrote, and of how far the conversation has come."""
    spoken = (turn for turn in turns if turn.role not in _INSTRUCTIONS)
    return _hash(turn if turn.role in ("user", "") else Message(turn.role, []) for turn in spoken)


def _pair_with_followers(first: list[_Answer], second: list[_Answer], signature: _Signature) -> int:
    """Pair by a signature, then the calls that continue paired ones. Returns how many pairs that made."""

    def with_model(answer: _Answer) -> Hashable | None:
        return None if (found := signature(answer)) is None else (found, answer.call.model, answer.call.scope)

    def follows(answer: _Answer) -> Hashable | None:
        return (answer.parent.pair, answer.new_turns) if answer.parent and answer.parent.partner else None

    count = _pair(first, second, with_model) + _pair(first, second, signature)
    while more := _pair(first, second, follows):
        count += more
    return count


def _pair(first: list[_Answer], second: list[_Answer], signature: _Signature) -> int:
    """Pair the calls with one signature, if on each side they are draws of one request."""
    buckets: dict[Hashable, tuple[list[_Answer], list[_Answer]]] = defaultdict(lambda: ([], []))
    for side, answers in enumerate((first, second)):
        for answer in answers:
            if answer.partner is None and (found := signature(answer)) is not None:
                buckets[found][side].append(answer)
    count = 0
    for sides in buckets.values():
        if all(len({each.call.group or each.call.key for each in side}) == 1 for side in sides):
            for one, other in zip(*(sorted(side, key=lambda each: each.call.draw) for side in sides), strict=False):
                one.partner, other.partner, count = other, one, count + 1
                one.pair = other.pair = id(one)
    return count


def _pair_reworded(a: RunSide, b: RunSide, first: list[_Answer], second: list[_Answer]) -> int:
    """Pair calls that quote paired replies, as a judge's do, or that differ by one edit to a shared template."""
    left = [[each for each in side if each.partner is None and each.whole is not None] for side in (first, second)]
    if not all(0 < len(side) <= _MOST_REWORDED for side in left):
        return 0
    texts = _user_texts(a.store, left[0], first) | _user_texts(b.store, left[1], second)
    if count := _pair_with_followers(first, second, texts.get):
        return count
    if not (edit := _edited_words(*(list(dict.fromkeys(filter(None, map(texts.get, side)))) for side in left))):
        return 0
    (old, new), earlier = edit, set(first)

    def unedited(answer: _Answer) -> Hashable | None:
        """The question may use the edit's words too, as in "Is 7 not prime?", so those beyond the edit count."""
        words = textdiff.WORD.findall(texts.get(answer, ""))
        others = tuple(word for word in words if word not in old and word not in new)
        beyond = Counter(word for word in words if word in old or word in new) - (old if answer in earlier else new)
        return (others, frozenset(beyond.items())) if others else None

    return _pair_with_followers(first, second, unedited)


def _user_texts(store: Store, wanted: list[_Answer], everything: list[_Answer]) -> dict[_Answer, str]:
    """What the user wrote in each call, with each reply that it quotes replaced by a name that both runs share."""
    quotes: dict[str, list[tuple[str, int | None]]] = defaultdict(list)
    changed = [each for each in everything if each.partner and each.partner.text != each.text]
    for answer in changed[:_MOST_REWORDED]:
        text = held.entry.reply.text.strip() if (held := reply_of(store, answer.call)) else ""
        if _SHORTEST_QUOTE <= len(text) <= _LONGEST_TEXT:
            quotes[text[:_SHORTEST_QUOTE]].append((text, answer.pair))
    texts = {}
    for answer in wanted:
        turns = conversation.read(
            prompt_of(answer.call, held.entry if (held := reply_of(store, answer.call)) else None)
        )
        text = "\n".join(part.text for turn in turns if turn.role in ("user", "") for part in turn.parts)
        if 0 < len(text) <= _LONGEST_TEXT:
            starts = dict.fromkeys(text[match.start() :][:_SHORTEST_QUOTE] for match in _WORD_START(text))
            quoted = [each for start in starts for each in quotes.get(start, ()) if each[0] in text]
            for quote, pair in sorted(quoted, key=lambda each: -len(each[0])):
                is_ambiguous = sum(other == quote for other, _ in quoted) > 1
                text = text.replace(quote, "reply" if is_ambiguous else f"reply{pair}")
            texts[answer] = text
    return texts


def _edited_words(ours: list[str], theirs: list[str]) -> list[Counter[str]]:
    """The old and the new words of the one edit that turns many of our texts into theirs, if there is such an edit."""
    from rapidfuzz import fuzz, process

    sample, seen = ours[:: max(1, len(ours) // _SAMPLE)], Counter[tuple[textdiff.Edit, ...]]()
    for text in sample:
        if nearest := process.extractOne(text, theirs, scorer=fuzz.ratio):
            seen[tuple(edit for edit in textdiff.edits(text, nearest[0]) if edit.is_change)] += 1
    for edit, count in seen.most_common(1):
        if edit and count >= max(3, len(sample) / 4):
            return [Counter(textdiff.WORD.findall(" ".join(side))) for side in zip(*edit, strict=True)]
    return []
