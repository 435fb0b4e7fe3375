"""A search table in PostgreSQL.

Its own parser and phrase search lose words in long texts. So `terms` only narrows the search to the
rows that have every word, and the columns that have them in order decide.
"""

from collections.abc import Iterable

from django.db import connection

from cacheapp.server.index import terms
from cacheapp.server.index.terms import Query, SearchText

LIKE, POSITION = "ILIKE", "strpos"

# A term is indexed by its start. A row's terms must fit in 1 MB.
_TERM_CHARACTERS, _TERM_BYTES = 40, 900_000
_OVERFLOW = "_more"


def create(table: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            f"CREATE TABLE {table} (rowid bigint PRIMARY KEY, text text, extra text, prompt text, prompt_extra text, "
            "text_words text, prompt_words text, terms tsvector)"
        )
        cursor.execute(f"CREATE INDEX ON {table} USING gin (terms)")


def insert(table: str, rows: Iterable[tuple[int, SearchText]]) -> None:
    with (
        connection.cursor() as cursor,
        connection.wrap_database_errors,
        cursor.copy(f"COPY {table} FROM STDIN") as copy,
    ):
        for row_id, row in rows:
            words = terms.words(row.text, row.extra), terms.words(row.prompt, row.prompt_extra)
            distinct = " ".join({word[:_TERM_CHARACTERS] for side in words for word in side.split()})
            fits = len(distinct.encode()) + 4 * distinct.count(" ") < _TERM_BYTES
            copy.write_row((row_id, *row, *words, distinct if fits else _OVERFLOW))


def compact(table: str) -> None:
    """Vacuum the table. Not FULL, which would lock the table, and behind it every writer of every cache."""
    with connection.cursor() as cursor:
        cursor.execute(f"VACUUM (INDEX_CLEANUP ON) {table}")


def has_phrases(table: str, query: Query) -> tuple[str, list[str]]:
    """The SQL condition for phrases. A term holds only letters, digits and marks, so none needs escaping."""
    wanted, conditions, patterns = [], [], []
    for word in query.words:
        needed = []
        for text, unfinished in word.phrases:
            needed += [f"'{term[:_TERM_CHARACTERS]}'" for term in text.split()]
            needed[-1] += ":*" * unfinished
        wanted.append(" | ".join([" & ".join(needed), *(f"'{mark}'" for mark in word.shared)]))
        ways = [" AND ".join([f"strpos({side}_words, %s) > 0"] * len(word.phrases)) for side, _ in query.sides]
        patterns += [phrase.pattern for _ in query.sides for phrase in word.phrases]
        if word.shared:
            ways.append("prompt_extra ~ %s")
            patterns.append("|".join(word.shared))
        conditions.append(" OR ".join(f"({way})" for way in ways))
    sql = " AND ".join(f"({each})" for each in ["terms @@ %s::tsquery", *conditions])
    return sql, [f"{' & '.join(f'({each})' for each in wanted)} | {_OVERFLOW}", *patterns]
