"""Compares two texts word by word, in bounded time."""

import re
from collections import Counter
from typing import NamedTuple

# In scripts without spaces, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_TOKEN = re.compile(rf"{WORD.pattern}|\s+|.", re.DOTALL)
_MOST_PAIRS = 2_000_000_000
"""Past this product of lengths, all between the common start and end is one change."""


class Edit(NamedTuple):
    """A stretch of both texts. It is unchanged where the two are equal."""

    old: str
    new: str

    @property
    def is_change(self) -> bool:
        return self.old != self.new


def edits(old: str, new: str) -> list[Edit]:
    """Both texts, cut into stretches that are alike and stretches that differ."""
    from rapidfuzz.distance import Indel, Postfix, Prefix

    numbers: dict[str, int] = {}
    a, b = _TOKEN.findall(old), _TOKEN.findall(new)
    one, other = ([numbers.setdefault(token, len(numbers)) for token in tokens] for tokens in (a, b))
    start = Prefix.similarity(one, other)
    tail = Postfix.similarity(one[start:], other[start:])
    one, other = one[start : len(a) - tail], other[start : len(b) - tail]
    blocks = Indel.opcodes(one, other).as_matching_blocks() if len(one) * len(other) <= _MOST_PAIRS else []
    alike = [(start + block.a, start + block.b, block.size) for block in blocks]
    # A space or a mark that two changes have between them makes them one.
    alike = [each for each in alike if any(map(WORD.match, a[each[0] : each[0] + each[2]]))]
    made, i, j = [], 0, 0
    for at_a, at_b, size in [(0, 0, start), *alike, (len(a) - tail, len(b) - tail, tail)]:
        same = "".join(a[at_a : at_a + size])
        made += [Edit("".join(a[i:at_a]), "".join(b[j:at_b])), Edit(same, same)]
        i, j = at_a + size, at_b + size
    return [edit for edit in made if edit.old or edit.new]


def similarity(one: str, other: str) -> float:
    """The share of their words that two texts have in common, from 0 to 1, whatever the order."""
    if one == other:
        return 1.0
    a, b = Counter(WORD.findall(one)), Counter(WORD.findall(other))
    shared = (a & b).total()
    return (shared / a.total() + shared / b.total()) / 2 if shared else float(not a and not b)
