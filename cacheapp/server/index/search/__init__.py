"""The full-text tables. Each cache has its own, so a small cache never pays for a large one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from django.db import connection

from cacheapp.server import database
from cacheapp.server.index.search import postgres, sqlite
from cacheapp.server.index.terms import Query, SearchText, occurrences

_PREVIEW, _BEFORE_MATCH = 320, 50


class _Engine(Protocol):
    """A table has `rowid`, the columns of a `SearchText`, and whatever else its engine needs."""

    LIKE: str
    POSITION: str

    def create(self, table: str) -> None: ...

    def insert(self, table: str, rows: Iterable[tuple[int, SearchText]]) -> None: ...

    def compact(self, table: str) -> None: ...

    def has_phrases(self, table: str, query: Query) -> tuple[str, list[str]]: ...


def table(cache_id: int) -> str:
    return f"cacheapp_search_{cache_id:d}"


def create_table(cache_id: int) -> None:
    """Makes it afresh, empty."""
    drop_table(cache_id)
    _engine().create(table(cache_id))


def drop_table(cache_id: int) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"DROP TABLE IF EXISTS {table(cache_id)}")


def insert(cache_id: int, rows: Iterable[tuple[int, SearchText]]) -> None:
    _engine().insert(table(cache_id), rows)


def delete(cache_id: int, ids: Iterable[int]) -> None:
    database.execute_many(f"DELETE FROM {table(cache_id)} WHERE rowid = %s", [(each,) for each in sorted(ids)])


def compact(cache_id: int) -> None:
    """Erase deleted text from the search table. A delete only marks it as gone."""
    _engine().compact(table(cache_id))


def matching_ids(cache_id: int, query: Query, limit: int | None) -> list[int]:
    if not query.words:
        return []
    phrases, params = _engine().has_phrases(table(cache_id), query)
    literals, patterns = _has_literals(query)
    with connection.cursor() as cursor:
        most = f"LIMIT {limit:d}" if limit else ""
        cursor.execute(f"SELECT rowid FROM {table(cache_id)} WHERE {phrases}{literals} {most}", [*params, *patterns])
        return [row[0] for row in cursor.fetchall()]


def condition(cache_id: int, query: Query, id_column: str) -> tuple[str, list[str]]:
    """SQL that tests one row at a time, for a query that matches too many to list."""
    name = table(cache_id)
    phrases, params = _engine().has_phrases(name, query)
    literals, patterns = _has_literals(query)
    # The plus sign keeps SQLite from starting at the matches and sorting them all.
    sql = f"+{id_column} IN (SELECT rowid FROM {name} WHERE {phrases})"
    if literals:
        sql += f" AND EXISTS (SELECT 1 FROM {name} WHERE rowid = {id_column}{literals})"
    return sql, [*params, *patterns]


def tried(cache_id: int, query: Query, ids: Iterable[int]) -> Iterator[bool]:
    """Whether each of these rows matches, reading one only when its answer is wanted."""
    columns = ", ".join(SearchText._fields)
    with connection.cursor() as cursor:
        for each in ids:
            row = cursor.execute(f"SELECT {columns} FROM {table(cache_id)} WHERE rowid = %s", [each]).fetchone()
            yield row is not None and query.matches(SearchText(*row))


def previews(cache_id: int, ids: Sequence[int], word: str = "", column: str = "text") -> dict[int, str]:
    """The start of each reply or prompt, or the part where `word` first occurs."""
    shown, marks, found = column if word else f"substr({column}, 1, {_PREVIEW})", ", ".join(["%s"] * len(ids)), {}
    with connection.cursor() as cursor:
        for each, text in cursor.execute(f"SELECT rowid, {shown} FROM {table(cache_id)} WHERE rowid IN ({marks})", ids):
            match = next(occurrences(text, [word]), (0, 0))[0]
            start = match - _BEFORE_MATCH if match > 2 * _BEFORE_MATCH else 0
            found[each] = "…" * bool(start) + text[start : start + _PREVIEW]
    return found


def _engine() -> _Engine:
    return postgres if database.is_postgres() else sqlite


def _has_literals(query: Query) -> tuple[str, list[str]]:
    like, sql, params = rf"{_engine().LIKE} %s ESCAPE '\'", "", []
    for word in (word for word in query.words if word.literals):
        patterns = ["%" + re.sub(r"[\\%_]", r"\\\g<0>", literal) + "%" for literal in word.literals]
        ways = [" AND ".join([f"({text} {like} OR {extra} {like})"] * len(patterns)) for text, extra in query.sides]
        params += [pattern for _ in query.sides for pattern in patterns for _ in ("text", "extra")]
        ways += [f"{_engine().POSITION}(prompt_extra, %s) > 0"] * len(word.shared)
        params += word.shared
        sql += f" AND ({' OR '.join(f'({way})' for way in ways)})"
    return sql, params
