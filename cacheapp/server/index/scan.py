"""Applies a filter to a cache that has no index, by reading every entry."""

from collections.abc import Iterable

from cacheapp.server.index import rows, terms
from cacheapp.server.index.filters import Filter
from cacheapp.stores.base import Store
from cacheapp.system import files


def matching(store: Store, chosen: Filter, among: Iterable[str] | None = None) -> list[str]:
    """The keys that match, sorted, as the index would give them. The filter's `run` is left to `among`."""
    by_text, by_key, text_matches = [], [], False
    with files.translate_os_errors(f"read {store.location}"), store.reader() as reader:
        query, prefix = chosen.query(reader.count()), chosen.key_prefix(text_matches=False)
        for row in map(rows.read_row, reader.records(None if among is None else reader.held(sorted(among)))):
            prompt = rows.SEPARATOR.join([row.search.prompt, *row.long_messages.values()])
            matches = not query or query.matches(
                row.search._replace(prompt=prompt, prompt_extra=terms.extra_terms(prompt))
            )
            text_matches |= matches
            if chosen.admits(row.facets):
                by_text += [row.key] * matches
                by_key += [row.key] * bool(prefix and row.key.startswith(prefix))
    return sorted({*by_text, *(by_key if chosen.key_prefix(text_matches=text_matches) else ())})
