"""Finds the kept requests that are most like a given one, among hundreds of thousands.

A request has a few signatures, which find any one change outside its question, and the phrases of its question.
What many requests share, as they do a template, tells nothing and is passed over. So the work for each request, and
for each search, does not grow with the cache. The postings are in memory, or in a server's search table.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from cacheapp.core.conversation import CONVERSATION
from cacheapp.core.textdiff import WORD
from cacheapp.runs import outline
from cacheapp.runs.outline import Outline

COMMON = 255
"""A feature that this many requests have is common."""
_MOST_CANDIDATES, _MOST_READ = 40, 500
_MOST_PARTS, _MOST_WORDS, _MOST_TRIPLES = 24, 60, 8

_dump = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class Candidate(NamedTuple):
    """Entries that hold one request, oldest first. They differ only in their draws."""

    keys: list[str]
    score: int


class RequestIndex(Protocol):
    """Requests have numbers. A list of them ends at `COMMON`."""

    def with_signature(self, signature: int) -> list[int]: ...

    def with_phrase(self, phrase: str) -> list[int]: ...

    def entries(self, numbers: Iterable[int]) -> Iterable[tuple[int, float, str]]:
        """The entries that hold these requests, each as the number, its date and its key."""

    def has_entries(self, before: float) -> bool: ...

    def lacks_requests(self) -> bool:
        """Whether the cache has entries, and none has its request."""


def nearest(index: RequestIndex, request: Outline, before: float) -> list[Candidate]:
    """The requests that are like this one and were stored before a time, best first."""
    found: list[Candidate] = []
    if not index.has_entries(before):
        return found
    question = outline.question(request)
    for lists in map(index.with_signature, signatures(request, question)), map(index.with_phrase, phrases(question)):
        postings = list(lists)
        if best := _best(index, [numbers for numbers in postings if len(numbers) < COMMON], before):
            return best
        found = _best(index, postings, before) or found
    return found


def signatures(request: Outline, question: str) -> list[int]:
    """Hashes of the whole request, of the request with each part left out, and of its question."""
    parts = []
    for name, value in request.items():
        items = value if name in CONVERSATION and isinstance(value, list) else [value]
        parts += [stable_hash(f"{name} {place} {_dump(item)}") for place, item in enumerate(items)]
    total = sum(parts)
    chosen = parts if len(parts) <= _MOST_PARTS else parts[: _MOST_PARTS // 2] + parts[-_MOST_PARTS // 2 :]
    return [*((total - part) % 2**64 for part in (0, *chosen)), stable_hash(question)]


def phrases(question: str) -> list[str]:
    """A sample of a question's runs of three words, and then its words. Of a long one, only those at its ends."""
    words = WORD.findall(question.lower())
    triples = sorted(set(map(" ".join, zip(words, words[1:], words[2:], strict=False))), key=stable_hash)
    words = list(dict.fromkeys(words))
    words = words if len(words) <= _MOST_WORDS else words[: _MOST_WORDS // 4] + words[-3 * _MOST_WORDS // 4 :]
    return triples[:_MOST_TRIPLES] + words


def stable_hash(text: str) -> int:
    """The same in every process, which `hash` of a string is not."""
    return xxh3_64_intdigest(text.encode(errors="replace"))


def _best(index: RequestIndex, postings: list[list[int]], before: float) -> list[Candidate]:
    """The requests that share the most, where a rare feature counts for more, as far as they are near the best."""
    scores: Counter[int] = Counter()
    for numbers in filter(None, postings):
        scores.update(dict.fromkeys(numbers, COMMON**2 // len(numbers)))
    keys: dict[int, list[str]] = defaultdict(list)
    for number, created, key in sorted(index.entries(dict(scores.most_common(_MOST_READ))), key=lambda row: row[1:]):
        if created < before:
            keys[number].append(key)
    ranked = sorted((Candidate(keys[number], scores[number]) for number in keys), key=lambda each: -each.score)
    return [each for each in ranked[:_MOST_CANDIDATES] if each.score >= ranked[0].score / 3]
