"""A cache's search table as the index of its kept requests."""

from collections.abc import Iterable
from dataclasses import dataclass

from cacheapp.runs import similar
from cacheapp.runs.outline import Outline
from cacheapp.runs.similar import COMMON
from cacheapp.server.index import search, terms
from cacheapp.server.index.terms import Query
from cacheapp.server.models import IndexedEntry, RegisteredCache


@dataclass(frozen=True, slots=True)
class IndexedRequests:
    cache: RegisteredCache

    def lacks_requests(self) -> bool:
        return self.cache.groups.exists() and not self._ids(terms.of_mark(terms.HAS_REQUEST), 1)

    def has_entries(self, before: float) -> bool:
        return IndexedEntry.objects.filter(cache=self.cache, created__lt=before).exists()

    def with_signature(self, signature: int) -> list[int]:
        return self._ids(terms.of_mark(terms.mark(signature)), COMMON)

    def with_phrase(self, phrase: str) -> list[int]:
        return self._ids(terms.parse(f'"{phrase}"', shortest_prefix=terms.MAX_QUERY, scope="prompt"), COMMON)

    def entries(self, numbers: Iterable[int]) -> Iterable[tuple[int, float, str]]:
        return IndexedEntry.objects.filter(pk__in=numbers).values_list("pk", "created", "key")

    def draws_of(self, request: Outline, most: int) -> list[str]:
        """The keys of the entries that hold this very request."""
        ids = self._ids(terms.of_mark(terms.mark(similar.signatures(request, "")[0])), most)
        return list(IndexedEntry.objects.filter(pk__in=ids).values_list("key", flat=True))

    def _ids(self, query: Query, most: int) -> list[int]:
        return search.matching_ids(self.cache.pk, query, most)
