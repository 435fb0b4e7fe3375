"""The test: whether stored replies stand out from new replies to the same requests.

An honest stored reply is one more draw, so among a request's replies it is no likelier than any other to be the one
furthest from the rest, or to use a given phrase. A permutation test of that needs no model of the text.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import combinations, compress, count, islice, pairwise
from operator import not_
from typing import NamedTuple

from rapidfuzz.distance import Indel, Prefix

ALPHA = 0.005
"""The share of honest caches that are said to differ."""
FEWEST = 10
"""With fewer requests, a result of `consistent` would say next to nothing."""
_PERMUTATIONS, _ENOUGH_AS_LARGE = 5_000, 50
_MOST_WORDS, _LAST_WORDS, _PHRASES = 2_000, 3, 200
# One model's embeddings differ about so much between machines and number types.
_SAME_DIRECTION = 1e-3
_TIE = 1e-9
# llama.cpp at temperature 0 was measured to change about one word in a hundred between two starts.
_ROUNDING, _EDGE_WORDS = 0.03, 8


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


def p_value(requests: Sequence[Sequence[Content]], chance: random.Random, repeatable: Collection[int] = ()) -> float:
    """How often honest stored replies would stand out so much. Each request has its replies, the stored one first.

    `repeatable` has the places of the requests that are greedy or have a seed. A server's prompt cache makes their new
    replies agree with each other more than with an honest stored one, so they must also differ by more than rounding.
    """
    is_text = [place in repeatable and not any(each.vectors for each in asked) for place, asked in enumerate(requests)]
    p = _permutation_tests(requests, chance)
    if not any(is_text):
        return p
    partings = list(map(_parting, compress(requests, is_text)))
    tests = [_rounding_test(partings, _first_places), _rounding_test(partings, _last_places), _one_place_test(partings)]
    if others := list(compress(requests, map(not_, is_text))):
        tests.append(_permutation_tests(others, chance))
    return max(p, min(1, len(tests) * min(tests)))


def _permutation_tests(requests: Sequence[Sequence[Content]], chance: random.Random) -> float:
    """Of whole replies, of their last words, where an eval's answer is, and of habits of wording."""
    endings = [[Content(_last_words(each.words), each.vectors) for each in replies] for replies in requests]
    tests, least = ((_remoteness_test, requests), (_remoteness_test, endings), (_wording_test, requests)), 1.0
    for test, compared in tests:
        if least > 1 / _PERMUTATIONS:
            least = min(least, test(compared, chance))
    return min(1, len(tests) * least)


class _Parting(NamedTuple):
    """For how many of its words a stored reply agrees with any of the new ones."""

    length: int
    shared: int
    is_same: bool


def _parting(replies: Sequence[Content]) -> _Parting:
    stored, *new = (each.words for each in replies)
    return _Parting(len(stored), max(Prefix.similarity(stored, each) for each in new), stored in new)


def _rounding_test(partings: Sequence[_Parting], edge: Callable[[int], range]) -> float:
    """How often rounding alone would make so many stored replies part from all the new ones, at these places."""
    parted = sum(not each.is_same and each.shared in edge(each.length) for each in partings)
    return _by_rounding(parted, sum(place <= each.shared for each in partings for place in edge(each.length)))


def _one_place_test(partings: Sequence[_Parting]) -> float:
    """The same for any one place, since replies in JSON or with a stock opening all part where their content starts."""
    parted = Counter(each.shared for each in partings if not each.is_same)
    tests = (_by_rounding(many, sum(each.shared >= place for each in partings)) for place, many in parted.items())
    return min(1, (1 + max(each.shared for each in partings)) * min(tests, default=1))


def _by_rounding(parted: int, reached: int) -> float:
    return sum(_binomial(reached, many, _ROUNDING) for many in range(parted, reached + 1))


def _first_places(length: int) -> range:
    return range(min(length + 1, _EDGE_WORDS))


def _last_places(length: int) -> range:
    return range(max(0, length + 1 - _EDGE_WORDS), length + 1)


def _binomial(tries: int, successes: int, each: float) -> float:
    ways = math.lgamma(tries + 1) - math.lgamma(successes + 1) - math.lgamma(tries - successes + 1)
    return math.exp(ways + successes * math.log(each) + (tries - successes) * math.log1p(-each))


def _remoteness_test(requests: Sequence[Sequence[Content]], chance: random.Random) -> float:
    """Scores are standardised within a request, so a small edit among equal replies weighs like another answer."""
    scores = [_standardised(each) for each in map(remoteness, requests) if max(each) - min(each) > _TIE]
    return _share_as_large(sum(each[0] for each in scores), (sum(map(chance.choice, scores)) for _ in count()))


def _wording_test(requests: Sequence[Sequence[Content]], chance: random.Random) -> float:
    """Whether stored replies use the same phrases more, or less, than new ones, across different requests.

    Sampled replies all differ a lot, so another model's is hardly more remote. Its habits still show in the sum.
    """
    used = [[_phrases(each.words) for each in replies] for replies in requests]
    varying = Counter(phrase for sets in used for phrase in sorted(set.union(*sets) - set.intersection(*sets)))
    weights = {phrase: 1 / math.sqrt(often + 2) for phrase, often in varying.most_common(_PHRASES) if often > 1}

    def excesses(sets: list[set[tuple[str, ...]]]) -> list[tuple[list[float], float]]:
        """For each reply, how much more it uses each phrase than its request's replies do, and the sum of squares."""
        shares = {phrase: sum(phrase in each for each in sets) / len(sets) for phrase in weights}
        rows = ([((phrase in each) - share) * weights[phrase] for phrase, share in shares.items()] for each in sets)
        return [(row, math.hypot(*row) ** 2) for row in rows]

    def agreement(chosen: list[tuple[list[float], float]]) -> float:
        """The sum of the products of all pairs of rows."""
        totals = map(sum, zip(*(row for row, _ in chosen), strict=True))
        return math.hypot(*totals) ** 2 - sum(squares for _, squares in chosen)

    rows = list(map(excesses, used))
    shuffled = (agreement(list(map(chance.choice, rows))) for _ in count())
    return _share_as_large(agreement([each[0] for each in rows]), shuffled)


def _share_as_large(observed: float, shuffled: Iterator[float]) -> float:
    """A p-value that stops early once it is plainly large (Besag and Clifford, 1991)."""
    as_large = 0
    for tried, value in enumerate(islice(shuffled, _PERMUTATIONS), 1):
        as_large += value >= observed - _TIE
        if as_large == _ENOUGH_AS_LARGE:
            return as_large / tried
    return (1 + as_large) / (1 + _PERMUTATIONS)


def _phrases(words: Sequence[str]) -> set[tuple[str, ...]]:
    """A reply's words and pairs of words. Its first word also makes a pair with the start."""
    words = _ends(words)
    return {*zip(words), *pairwise(["", *words])}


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
