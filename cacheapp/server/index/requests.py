"""Finds the kept requests that are most like a given one, in a cache's search table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cacheapp.core.textdiff import WORD
from cacheapp.runs import outline, similar
from cacheapp.runs.outline import Outline
from cacheapp.runs.similar import COMMON, Candidate
from cacheapp.server.index import search, terms
from cacheapp.server.index.terms import Query
from cacheapp.server.models import IndexedEntry, RegisteredCache

_MOST_WORDS, _PARTS = 60, 4
_MOST_READ = 500


@dataclass(frozen=True, slots=True)
class IndexedRequests:
    cache: RegisteredCache

    def lacks_requests(self) -> bool:
        return self.cache.groups.exists() and not self._ids(terms.of_mark(terms.HAS_REQUEST), 1)

    def search(self, request: Outline, before: float) -> list[Candidate]:
        entries = IndexedEntry.objects.filter(cache=self.cache)
        if not entries.filter(created__lt=before).exists():
            return []
        found: list[Candidate] = []
        # The marks find any one change outside the question. Only if they do not are its words tried.
        for queries in (map(terms.of_mark, map(terms.mark, similar.marks(request))), _by_words(request)):
            postings = [self._ids(query, COMMON) for query in queries]
            for chosen in ([ids for ids in postings if len(ids) < COMMON], postings):
                scores = dict(similar.rank(chosen)[:_MOST_READ])
                rows = IndexedEntry.objects.filter(pk__in=scores).values_list("pk", "created", "key")
                ranked = sorted((-scores[pk], created, key) for pk, created, key in rows if created < before)
                found = similar.best_candidates(Candidate([key], -score) for score, _, key in ranked) or found
                if ranked and chosen is not postings:
                    return found
        return found

    def draws_of(self, request: Outline, most: int) -> list[str]:
        """The keys of the entries that hold this very request."""
        ids = self._ids(terms.of_mark(terms.mark(similar.marks(request)[0])), most)
        return list(IndexedEntry.objects.filter(pk__in=ids).values_list("key", flat=True))

    def _ids(self, query: Query, most: int) -> list[int]:
        return search.matching_ids(self.cache.pk, query, most)


def _by_words(request: Outline) -> Iterator[Query]:
    """Searches for the question's words with each quarter left out in turn, and for each word alone."""
    words = list(dict.fromkeys(WORD.findall(outline.question(request))))
    words = words if len(words) <= _MOST_WORDS else words[: _MOST_WORDS // 4] + words[-3 * _MOST_WORDS // 4 :]
    query = terms.parse(" ".join(words), shortest_prefix=terms.MAX_QUERY, scope="prompt")
    count = len(query.words)
    for part in range(_PARTS):
        yield replace(query, words=query.words[: part * count // _PARTS] + query.words[(part + 1) * count // _PARTS :])
    yield from (replace(query, words=[word]) for word in query.words)
