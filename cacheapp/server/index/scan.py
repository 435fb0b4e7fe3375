"""Applies a filter to a cache that has no index, by reading every entry."""

from collections.abc import Callable, Container, Iterable

from cacheapp.formats.interface import EntryBytes
from cacheapp.server.index import rows, terms
from cacheapp.server.index.filters import Filter
from cacheapp.stores.base import Store
from cacheapp.system import os_errors


def matching(store: Store, chosen: Filter, among: Iterable[str] | None = None) -> list[str]:
    """The keys that match, sorted, as the index would give them. The filter's `run` is left to `among`."""
    by_text, by_key, text_matches = [], [], False
    with os_errors.translated(f"read {store.location}"), store.reader() as reader:
        query, prefix = chosen.query(reader.count()), chosen.key_prefix(text_matches=False)
        for row in map(rows.read_row, reader.read_all(None if among is None else reader.held(sorted(among)))):
            matches = _has_text(query, row)
            text_matches |= matches
            if chosen.admits(row.facets):
                by_text += [row.key] * matches
                by_key += [row.key] * bool(prefix and row.key.startswith(prefix))
    return sorted({*by_text, *(by_key if chosen.key_prefix(text_matches=text_matches) else ())})


def matcher(chosen: Filter, among: Container[tuple[str, str]] | None = None) -> Callable[[EntryBytes], bool]:
    """Tests one file, such as a copy in the trash. `among` has the key and the start of the hash of a run's replies."""
    query = chosen.query(0)

    def matches(stored: EntryBytes) -> bool:
        row = rows.read_row(stored)
        return chosen.admits(row.facets) and _has_text(query, row) and (among is None or (row.key, row.reply) in among)

    return matches


def is_found_in(chosen: Filter, text: str) -> bool:
    """Whether a filter's search matches some other text."""
    query, extra = chosen.query(0), terms.extra_terms(text)
    return query is not None and query.matches(terms.SearchText(text, extra, text, extra))


def _has_text(query: terms.Query | None, row: rows.Row) -> bool:
    prompt = rows.SEPARATOR.join([row.search.prompt, *row.long_messages.values()])
    return not query or query.matches(row.search._replace(prompt=prompt, prompt_extra=terms.extra_terms(prompt)))
