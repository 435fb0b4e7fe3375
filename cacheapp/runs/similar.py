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
from collections.abc import Iterator
from typing import NamedTuple

from cacheapp.core.reply import Entry
from cacheapp.core.textdiff import WORD
from cacheapp.runs.outline import CONVERSATION, Outline, outline, texts

MAX_REQUESTS = 1_000_000

_COMMON = 255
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


class SimilarRequests:
    def __init__(self) -> None:
        self._counts = bytearray(_CELLS)
        # Each posting is a feature in the high half and a request's number in the low half.
        self._segments: list[array[int]] = []
        self._recent: dict[int, list[int]] = {}
        self._recent_size = 0
        self._numbers: dict[int, int] = {}
        self._entries: list[str] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry) -> None:
        if entry.request is None:
            return
        request = outline(entry.request)
        whole, *others = _signatures(request)
        line = f"{entry.created or 0:.6f} {entry.key}\n"
        if (number := self._numbers.get(whole)) is not None:
            self._entries[number] += line
        elif (number := len(self._entries)) < MAX_REQUESTS:
            self._numbers[whole] = number
            self._entries.append(line)
            for feature in {whole, *others, *self._text_features(request)}:
                if self._counts[feature % _CELLS] < _COMMON:
                    self._counts[feature % _CELLS] += 1
                    self._recent.setdefault(feature & _LOW, []).append(number)
                    self._recent_size += 1
            if self._recent_size >= _SEGMENT:
                self._seal()

    def search(self, request: Outline, before: float) -> Iterator[Candidate]:
        """The requests that share a feature with this one and were stored before a time, best first."""
        features = {*_signatures(request), *self._text_features(request)}
        rare = {feature for feature in features if self._counts[feature % _CELLS] < _COMMON}
        for chosen in (rare, features - rare):
            scores: Counter[int] = Counter()
            for numbers in filter(None, map(self._postings, chosen)):
                weight = _COMMON**2 // len(numbers)
                for number in numbers:
                    scores[number] += weight
            for number, score in scores.most_common():
                stored = sorted(
                    (float(line[0]), line[1]) for line in map(str.split, self._entries[number].splitlines())
                )
                if keys := [key for created, key in stored if created < before]:
                    yield Candidate(keys, score if chosen is rare else score / _COMMON)

    def _text_features(self, request: Outline) -> Iterator[int]:
        counts, strings = self._counts, list(texts(request))
        for text in strings if len(strings) <= _MOST_TEXTS else strings[:20] + strings[20 - _MOST_TEXTS :]:
            yield (whole := hash(text))
            if counts[whole % _CELLS] == _COMMON:
                continue
            lines = [line for line in text.split("\n") if counts[hash(line) % _CELLS] < _COMMON][-_MOST_SENTENCES:]
            pieces = (each for line in lines for each in _SENTENCE_END.split(line))
            sentences = [each for each in pieces if counts[hash(each) % _CELLS] < _COMMON][-_MOST_SENTENCES:]
            yield from map(hash, lines + sentences)
            words = WORD.findall(" ".join(sentences)[-20 * _MOST_WORDS :])[-_MOST_WORDS:]
            shingles = {*map(hash, words), *map(hash, zip(words, words[1:], words[2:], strict=False))}
            yield from sorted(each for each in shingles if counts[each % _CELLS] < _COMMON)[:_SAMPLE]

    def _postings(self, feature: int) -> list[int]:
        feature &= _LOW
        found = list(self._recent.get(feature, ()))
        for segment in self._segments:
            start = bisect_left(segment, feature << 32)
            found += (each & _LOW for each in segment[start : bisect_left(segment, (feature + 1) << 32, start)])
        return found

    def _seal(self) -> None:
        postings = (feature << 32 | number for feature, numbers in self._recent.items() for number in numbers)
        self._segments.append(array("Q", sorted(postings)))
        self._recent, self._recent_size = {}, 0


def _signatures(request: Outline) -> list[int]:
    """A hash of the whole request, and then one with each part left out. So one change leaves one of them as it was."""
    parts = []
    for name, value in request.items():
        items = value if name in CONVERSATION and isinstance(value, list) else [value]
        parts += [hash((name, place, _dump(item))) for place, item in enumerate(items)]
    total = sum(parts)
    chosen = parts if len(parts) <= _MOST_PARTS else parts[: _MOST_PARTS // 2] + parts[-_MOST_PARTS // 2 :]
    return [hash(str(total - part)) for part in (0, *chosen)]
