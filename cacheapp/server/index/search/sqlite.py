"""A search table in SQLite: FTS5."""

from collections.abc import Iterable

from django.db import connection

from cacheapp.core.limits import MIB
from cacheapp.server import database
from cacheapp.server.index.terms import Query, SearchText

LIKE, POSITION = "LIKE", "instr"
_COLUMNS = ", ".join(SearchText._fields)


def create(table: str) -> None:
    tokenizer = "unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
    with connection.cursor() as cursor:
        cursor.execute(f'CREATE VIRTUAL TABLE {table} USING fts5({_COLUMNS}, columnsize=0, tokenize="{tokenizer}")')
        # Fewer, larger segments: by default, much of a first index goes into merging small ones.
        for option, value in (("hashsize", 16 * MIB), ("automerge", 8)):
            cursor.execute(f"INSERT INTO {table} ({table}, rank) VALUES (%s, %s)", [option, value])


def insert(table: str, rows: Iterable[tuple[int, SearchText]]) -> None:
    values = [(row_id, *row) for row_id, row in rows]
    database.execute_many(f"INSERT INTO {table} (rowid, {_COLUMNS}) VALUES (%s, %s, %s, %s, %s)", values)


def compact(table: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} ({table}) VALUES ('optimize')")


def has_phrases(table: str, query: Query) -> tuple[str, list[str]]:
    """The SQL condition for phrases. A phrase holds no quotation mark, since symbols have terms of their own."""
    columns = "" if query.scope == "all" else f"{{{' '.join(query.sides[0])}}} : "
    conditions = []
    for word in query.words:
        phrases = " ".join(f'"{text}"{"*" * unfinished}' for text, unfinished in word.phrases)
        conditions.append(" OR ".join([f"{columns}({phrases})", *(f'"{mark}"' for mark in word.shared)]))
    return f"{table} MATCH %s", [" AND ".join(f"({each})" for each in conditions)]
