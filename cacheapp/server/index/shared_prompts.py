"""Indexes a long message that many prompts repeat, such as a system prompt, only once.

Each row that has it holds a mark in its place, and a search that matches the message also looks for the mark.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from cacheapp.server.index import search, terms
from cacheapp.server.index.rows import SEPARATOR, Row
from cacheapp.server.index.terms import Query, SearchText
from cacheapp.server.models import RegisteredCache, SharedPrompt

_REPEATS = 4
_MOST_SHARED = 200
"""For one cache. Further messages are indexed with each entry."""
_MOST_WATCHED = 100_000

_seen: Counter[tuple[int, str]] = Counter()


def search_texts(cache: RegisteredCache, rows: Sequence[Row]) -> Iterator[SearchText]:
    """The rows for the search table. Call it inside the transaction that adds them."""
    stored = SharedPrompt.objects.filter(cache=cache)
    shared = set(stored.values_list("mark", flat=True)) if any(row.long_messages for row in rows) else set()
    for row in rows:
        own, marks = [], []
        for mark, text in row.long_messages.items():
            if mark not in shared and len(shared) < _MOST_SHARED and _is_repeated(cache, mark):
                shared.add(stored.create(cache=cache, mark=mark, text=text).mark)
            if mark in shared:
                marks.append(mark)
            else:
                own.append(text)
        extra = [row.search.prompt_extra, *map(terms.extra_terms, own), *marks]
        yield row.search._replace(prompt=SEPARATOR.join([row.search.prompt, *own]), prompt_extra=" ".join(extra))


def with_shared(cache: RegisteredCache, query: Query) -> Query:
    """The query, with the marks of the shared messages that each of its words matches."""
    if query.scope == "reply":
        return query
    shared = list(SharedPrompt.objects.filter(cache=cache).values_list("mark", "text"))
    marks = ([mark for mark, text in shared if word.matches(text, _extra(text))] for word in query.words)
    return replace(query, words=[replace(word, shared=found) for word, found in zip(query.words, marks, strict=True)])


def drop_unused(cache: RegisteredCache) -> None:
    """Delete the messages that no indexed entry has any more. Call it inside a transaction."""
    for pk, mark in SharedPrompt.objects.filter(cache=cache).values_list("pk", "mark"):
        if not search.matching_ids(cache.pk, terms.of_mark(mark), 1):
            SharedPrompt.objects.filter(pk=pk).delete()


def _is_repeated(cache: RegisteredCache, mark: str) -> bool:
    if len(_seen) > _MOST_WATCHED:
        _seen.clear()
    _seen[cache.pk, mark] += 1
    return _seen[cache.pk, mark] >= _REPEATS


_extra = lru_cache(maxsize=_MOST_SHARED)(terms.extra_terms)
