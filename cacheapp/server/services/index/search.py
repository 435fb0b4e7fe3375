"""The full-text tables. Each cache has its own, so a small cache never pays for a large one."""

import re
from collections.abc import Iterable, Sequence

from django.db import connection

from cacheapp.core.limits import MIB
from cacheapp.server.services.index.terms import Query

_PREVIEW, _BEFORE_MATCH = 320, 50
_HOLDS = r"(text LIKE %s ESCAPE '\' OR extra LIKE %s ESCAPE '\')"


def table(cache_id: int) -> str:
    return f"cacheapp_search_{cache_id:d}"


def create_table(cache_id: int) -> None:
    """Makes it afresh, empty."""
    name = table(cache_id)
    tokenizer = "unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
    drop_table(cache_id)
    with connection.cursor() as cursor:
        cursor.execute(f'CREATE VIRTUAL TABLE {name} USING fts5(text, extra, columnsize=0, tokenize="{tokenizer}")')
        # Fewer, larger segments: by default, most of a first index goes into merging small ones.
        for option, value in (("hashsize", 16 * MIB), ("automerge", 8)):
            cursor.execute(f"INSERT INTO {name} ({name}, rank) VALUES (%s, %s)", [option, value])


def drop_table(cache_id: int) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"DROP TABLE IF EXISTS {table(cache_id)}")


def insert(cache_id: int, rows: Iterable[tuple[int, str, str]]) -> None:
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO {table(cache_id)} (rowid, text, extra) VALUES (%s, %s, %s)", list(rows))


def delete(cache_id: int, ids: Iterable[int]) -> None:
    with connection.cursor() as cursor:
        cursor.executemany(f"DELETE FROM {table(cache_id)} WHERE rowid = %s", [(each,) for each in sorted(ids)])


def compact(cache_id: int) -> None:
    """A delete only marks its terms as gone. This rewrites the table without them."""
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table(cache_id)} ({table(cache_id)}) VALUES ('optimize')")


def matching_ids(cache_id: int, query: Query, limit: int | None) -> list[int]:
    name = table(cache_id)
    conditions = " AND ".join([f"{name} MATCH %s", *[_HOLDS] * len(query.literals)])
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT rowid FROM {name} WHERE {conditions} LIMIT %s", [query.match, *_patterns(query), limit or -1]
        )
        return [row[0] for row in cursor.fetchall()]


def condition(cache_id: int, query: Query, id_column: str) -> tuple[str, list[str]]:
    """SQL that tests one row at a time, for a query that matches too many to list."""
    name = table(cache_id)
    # The plus sign keeps SQLite from starting at the matches and sorting them all.
    sql = f"+{id_column} IN (SELECT rowid FROM {name} WHERE {name} MATCH %s)"
    if query.literals:
        holds = " AND ".join([_HOLDS] * len(query.literals))
        sql += f" AND EXISTS (SELECT 1 FROM {name} WHERE rowid = {id_column} AND {holds})"
    return sql, [query.match, *_patterns(query)]


def previews(cache_id: int, ids: Sequence[int], word: str = "") -> dict[int, str]:
    """The start of each text, or the part where `word` first occurs."""
    found = "max(instr(lower(text), lower(%s)), instr(text, %s))"
    marks = ", ".join(["%s"] * len(ids))
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT id, start > 1, substr(text, start, {_PREVIEW}) FROM ("
            f"SELECT rowid AS id, text, CASE WHEN {found} > {2 * _BEFORE_MATCH} THEN {found} - {_BEFORE_MATCH} "
            f"ELSE 1 END AS start FROM {table(cache_id)} WHERE rowid IN ({marks}))",
            [*[word] * 4, *ids],
        )
        return {each: f"…{text}" if cut else text for each, cut, text in cursor.fetchall()}


def _patterns(query: Query) -> list[str]:
    escaped = [re.sub(r"[\\%_]", r"\\\g<0>", literal) for literal in query.literals]
    return [f"%{literal}%" for literal in escaped for _ in ("text", "extra")]
