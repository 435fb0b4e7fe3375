"""Finds the kept requests that are most like a given one, among hundreds of thousands.

Each request gives a few hashed features: itself with one part left out, its strings, their lines and sentences, and a
sample of their words. A feature that many requests share, as a long system prompt is, tells nothing and stops being
indexed. So the work for each request, and for each search, does not grow with the cache.
"""

import json
import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from cacheapp.core.conversation import CONVERSATION
from cacheapp.core.reply import Entry
from cacheapp.core.textdiff import WORD
from cacheapp.runs import outline
from cacheapp.runs.outline import Outline

MAX_REQUESTS = 1_000_000
COMMON = 255
"""A feature that this many requests have is common."""

_MOST_CANDIDATES = 40
_CELLS = 1 << 23
_LOW = (1 << 32) - 1
_SEGMENT = 200_000
_MOST_PARTS, _MOST_TEXTS, _MOST_SENTENCES, _MOST_WORDS, _SAMPLE = 24, 200, 256, 400, 10
_SENTENCE_END = re.compile(r"(?<=[.?!])\s|(?<=[。？！])")
_dump = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class Candidate(NamedTuple):
    """Entries that hold one request, oldest first. They differ only in their draws."""

    keys: list[str]
    score: float


class RequestIndex(Protocol):
    def search(self, request: Outline, before: float) -> list[Candidate]:
        """The requests that are like this one and were stored before a time, best first."""

    def lacks_requests(self) -> bool:
        """Whether the cache has entries, and none has its request."""


class Sketch(NamedTuple):
    """What the index needs of one entry. The first feature stands for the whole request."""

    key: str
    created: float
    features: list[int]


class Sketcher:
    """Gives requests' features, less those that it has found to be common."""

    def __init__(self) -> None:
        self._counts = bytearray(_CELLS)

    def sketch(self, entry: Entry) -> Sketch:
        features = self.features(outline.outline(entry.request)) if entry.request else []
        rare = [feature for feature in features[1:] if self.count(feature)]
        return Sketch(entry.key, entry.created or 0, features[:1] + rare)

    def features(self, request: Outline) -> list[int]:
        return list(dict.fromkeys([*_signatures(request), *self._text_features(request)]))

    def count(self, feature: int) -> bool:
        """Count one more request with a feature, unless it is common already. Returns whether it did."""
        if is_rare := self.is_rare(feature):
            self._counts[feature % _CELLS] += 1
        return is_rare

    def is_rare(self, feature: int) -> bool:
        return self._counts[feature % _CELLS] < COMMON

    def _text_features(self, request: Outline) -> Iterator[int]:
        is_rare, strings = self.is_rare, list(outline.texts(request))
        for text in strings if len(strings) <= _MOST_TEXTS else strings[:20] + strings[20 - _MOST_TEXTS :]:
            yield (whole := stable_hash(text))
            if not is_rare(whole):
                continue
            lines = [line for line in text.split("\n") if is_rare(stable_hash(line))][-_MOST_SENTENCES:]
            pieces = (each for line in lines for each in _SENTENCE_END.split(line))
            sentences = [each for each in pieces if is_rare(stable_hash(each))][-_MOST_SENTENCES:]
            yield from map(stable_hash, lines + sentences)
            found = WORD.findall(" ".join(sentences)[-20 * _MOST_WORDS :])[-_MOST_WORDS:]
            words = list(map(xxh3_64_intdigest, " ".join(found).encode(errors="replace").split()))
            shingles = sorted({*words, *map(abs, map(hash, zip(words, words[1:], words[2:], strict=False)))})
            yield from islice(filter(is_rare, shingles), _SAMPLE)


class SimilarRequests:
    """An index in memory, for a cache that no server has indexed."""

    def __init__(self) -> None:
        self.entries = 0
        self._sketcher = Sketcher()
        # Each posting is a feature in the high half and a request's number in the low half.
        self._segments: list[array[int]] = []
        self._recent: list[int] = []
        self._numbers: dict[int, int] = {}
        self._stored: list[str] = []

    def lacks_requests(self) -> bool:
        return bool(self.entries and not self._stored)

    def add(self, sketch: Sketch) -> None:
        self.entries += 1
        if not sketch.features:
            return
        line, count = f"{sketch.created:.6f} {sketch.key}\n", self._sketcher.count
        if (number := self._numbers.get(sketch.features[0])) is not None:
            self._stored[number] += line
        elif (number := len(self._stored)) < MAX_REQUESTS:
            self._numbers[sketch.features[0]] = number
            self._stored.append(line)
            self._recent += [(feature & _LOW) << 32 | number for feature in sketch.features if count(feature)]
            if len(self._recent) >= _SEGMENT:
                self._close_segment()

    def search(self, request: Outline, before: float) -> Iterator[Candidate]:
        self._close_segment()
        features = set(self._sketcher.features(request))
        rare = set(filter(self._sketcher.is_rare, features))
        for chosen in (rare, features - rare):
            for number, score in rank(map(self._postings, chosen)):
                lines = map(str.split, self._stored[number].splitlines())
                stored = sorted((float(created), key) for created, key in lines)
                if keys := [key for created, key in stored if created < before]:
                    yield Candidate(keys, score if chosen is rare else score / COMMON)

    def _postings(self, feature: int) -> list[int]:
        low, found = (feature & _LOW) << 32, []
        for segment in self._segments:
            start = bisect_left(segment, low)
            found += [each & _LOW for each in segment[start : bisect_left(segment, low + _LOW, start)]]
        return found

    def _close_segment(self) -> None:
        if self._recent:
            small = self._segments.pop() if self._segments and len(self._segments[-1]) < _SEGMENT else ()
            self._segments.append(array("Q", sorted([*small, *self._recent])))
            self._recent = []


def rank(postings: Iterable[list[int]]) -> list[tuple[int, int]]:
    """Order requests by the features that they share with one, where a rare feature counts for more."""
    scores: Counter[int] = Counter()
    for numbers in filter(None, postings):
        scores.update(dict.fromkeys(numbers, COMMON**2 // len(numbers)))
    return scores.most_common()


def best_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The first few candidates, as far as they score nearly as well as the best."""
    found: list[Candidate] = []
    for each in islice(candidates, _MOST_CANDIDATES):
        if found and each.score < found[0].score / 3:
            break
        found.append(each)
    return found


def marks(request: Outline) -> list[int]:
    """The few features that an index of words needs beside those: the signatures, and the question."""
    return [*_signatures(request), stable_hash(outline.question(request))]


def stable_hash(text: str) -> int:
    """The same in every process, which `hash` of a string is not."""
    return xxh3_64_intdigest(text.encode(errors="replace"))


def _signatures(request: Outline) -> list[int]:
    """A hash of the whole request, and then one with each part left out. So one change leaves one of them as it was."""
    parts = []
    for name, value in request.items():
        items = value if name in CONVERSATION and isinstance(value, list) else [value]
        parts += [stable_hash(f"{name} {place} {_dump(item)}") for place, item in enumerate(items)]
    total = sum(parts)
    chosen = parts if len(parts) <= _MOST_PARTS else parts[: _MOST_PARTS // 2] + parts[-_MOST_PARTS // 2 :]
    return [(total - part) % 2**64 for part in (0, *chosen)]
