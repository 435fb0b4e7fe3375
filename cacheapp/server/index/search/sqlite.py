"""A search table in SQLite: FTS5."""

from collections.abc import Iterable

from django.db import connection

from cacheapp.core.limits import MIB
from cacheapp.server import database
from cacheapp.server.index.terms import Query

LIKE, POSITION = "LIKE", "instr"


def create(table: str) -> None:
    tokenizer = "unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
    with connection.cursor() as cursor:
        cursor.execute(f'CREATE VIRTUAL TABLE {table} USING fts5(text, extra, columnsize=0, tokenize="{tokenizer}")')
        # Fewer, larger segments: by default, much of a first index goes into merging small ones.
        for option, value in (("hashsize", 16 * MIB), ("automerge", 8)):
            cursor.execute(f"INSERT INTO {table} ({table}, rank) VALUES (%s, %s)", [option, value])


def insert(table: str, rows: Iterable[tuple[int, str, str]]) -> None:
    database.execute_many(f"INSERT INTO {table} (rowid, text, extra) VALUES (%s, %s, %s)", list(rows))


def compact(table: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} ({table}) VALUES ('optimize')")


def has_phrases(table: str, query: Query) -> tuple[str, list[str]]:
    """The SQL condition for phrases. A phrase holds no quotation mark, since symbols have terms of their own."""
    return f"{table} MATCH %s", [" ".join(f'"{text}"{"*" * unfinished}' for text, unfinished in query.phrases)]
