"""The test: whether stored replies stand out from new replies to the same requests.

An honest stored reply is one more draw, so among a request's replies it is no likelier than any other to be the one
furthest from the rest. A permutation test of that needs no model of the text.
"""

import math
import random
import statistics
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from rapidfuzz.distance import Indel

ALPHA = 0.005
"""The share of honest caches that are said to differ."""
FEWEST = 10
"""With fewer requests, a result of `consistent` would say next to nothing."""
_PERMUTATIONS = 20_000
_MOST_WORDS, _LAST_WORDS = 2_000, 3
# One model's embeddings differ about so much between machines and number types.
_SAME_DIRECTION = 1e-3
_TIE = 1e-9


class Content(NamedTuple):
    """What is compared of a reply: its words, with those of its tool calls, or its embeddings."""

    words: Sequence[str] = ()
    vectors: Sequence[Sequence[float]] = ()


def distance(a: Content, b: Content) -> float:
    """From 0, for replies that are the same, to 1."""
    if not (a.vectors or b.vectors):
        return Indel.normalized_distance(_ends(a.words), _ends(b.words))
    if list(map(len, a.vectors)) != list(map(len, b.vectors)):
        return 1
    furthest = max(map(_cosine_distance, a.vectors, b.vectors))
    return 0 if furthest < _SAME_DIRECTION else min(1, furthest)


def remoteness(replies: Sequence[Content]) -> list[float]:
    """Each reply's mean distance to the others."""
    totals = [0.0] * len(replies)
    for one, other in combinations(range(len(replies)), 2):
        apart = distance(replies[one], replies[other])
        totals[one] += apart
        totals[other] += apart
    return [total / (len(replies) - 1) for total in totals]


def p_value(requests: Sequence[Sequence[Content]], chance: random.Random) -> float:
    """How often honest stored replies would stand out so much. Each request has its replies, the stored one first.

    The replies are tested whole, and again by their last words, since an eval's answer is often all that is forged.
    """
    endings = ([Content(_last_words(each.words), each.vectors) for each in replies] for replies in requests)
    whole, ending = (_permutation_test(list(map(remoteness, each)), chance) for each in (requests, endings))
    return min(1, 2 * min(whole, ending))


def _permutation_test(requests: Sequence[Sequence[float]], chance: random.Random) -> float:
    """Scores are standardised within a request, so a small edit among equal replies weighs as much as another answer."""
    scores = [_standardised(each) for each in requests if max(each) - min(each) > _TIE]
    observed = sum(each[0] for each in scores) - _TIE
    draws = zip(*(chance.choices(each, k=_PERMUTATIONS) for each in scores), strict=True)
    return (1 + sum(sum(draw) >= observed for draw in draws)) / (1 + _PERMUTATIONS) if scores else 1.0


def _standardised(values: Sequence[float]) -> list[float]:
    mean, spread = statistics.fmean(values), statistics.pstdev(values)
    return [(value - mean) / spread for value in values]


def _ends(words: Sequence[str]) -> Sequence[str]:
    """A long reply is compared by its start and its end, where its answer is."""
    return words if len(words) <= _MOST_WORDS else [*words[: _MOST_WORDS // 2], *words[-_MOST_WORDS // 2 :]]


def _last_words(words: Sequence[str]) -> Sequence[str]:
    return [word for word in words[-10 * _LAST_WORDS :] if word.isalnum()][-_LAST_WORDS:]


def _cosine_distance(a: Sequence[float], b: Sequence[float]) -> float:
    lengths = math.hypot(*a) * math.hypot(*b)
    if not 0 < lengths < math.inf:
        return float(a != b)
    return 1 - sum(x * y for x, y in zip(a, b, strict=True)) / lengths
