"""A search table in PostgreSQL.

Its own parser and phrase search lose words in long texts. So `terms` only narrows the search to the
rows that have every word, and `words`, which has them in order, decides.
"""

from collections.abc import Iterable

from django.db import connection

from cacheapp.server.index import terms
from cacheapp.server.index.terms import Query

LIKE, POSITION = "ILIKE", "strpos"

# A term is indexed by its start. A row's terms must fit in 1 MB.
_TERM_CHARACTERS, _TERM_BYTES = 40, 900_000
_OVERFLOW = "_more"


def create(table: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            f"CREATE TABLE {table} (rowid bigint PRIMARY KEY, text text, extra text, words text, terms tsvector)"
        )
        cursor.execute(f"CREATE INDEX ON {table} USING gin (terms)")


def insert(table: str, rows: Iterable[tuple[int, str, str]]) -> None:
    with (
        connection.cursor() as cursor,
        connection.wrap_database_errors,
        cursor.copy(f"COPY {table} FROM STDIN") as copy,
    ):
        for row_id, text, extra in rows:
            words = terms.words(text, extra)
            distinct = " ".join({word[:_TERM_CHARACTERS] for word in words.split()})
            fits = len(distinct.encode()) + 4 * distinct.count(" ") < _TERM_BYTES
            copy.write_row((row_id, text, extra, words, distinct if fits else _OVERFLOW))


def compact(table: str) -> None:
    """Vacuum the table. Not FULL, which would lock the table, and behind it every writer of every cache."""
    with connection.cursor() as cursor:
        cursor.execute(f"VACUUM (INDEX_CLEANUP ON) {table}")


def has_phrases(table: str, query: Query) -> tuple[str, list[str]]:
    """The SQL condition for phrases. A term holds only letters, digits and marks, so none needs escaping."""
    wanted = []
    for text, unfinished in query.phrases:
        wanted += [f"'{word[:_TERM_CHARACTERS]}'" for word in text.split()]
        wanted[-1] += ":*" * unfinished
    sql = "terms @@ %s::tsquery" + " AND strpos(words, %s) > 0" * len(query.phrases)
    return sql, [f"{' & '.join(wanted)} | {_OVERFLOW}", *(phrase.pattern for phrase in query.phrases)]
