"""Puts rows into the index and takes them out, keeping the groups' totals and the search table in step.

Several processes may do this at once. Each change checks the disk again inside its
transaction, so an indexer that read a file just before a purge cannot bring its text back.
"""

from collections import defaultdict
from collections.abc import Sequence

from django.db import connection
from django.db.models import F, Max

from cacheapp.server import database
from cacheapp.server.index import search, shared_prompts
from cacheapp.server.index.rows import Facets, Row
from cacheapp.server.models import Group, IndexedEntry, RegisteredCache, ShelvedUse
from cacheapp.stores.reader import Reader

_ENTRIES = IndexedEntry._meta.db_table
_GROUPS = Group._meta.db_table


class _Totals(defaultdict[int, list[int]]):
    """Changes to each group's entries, bytes and tokens."""

    def __init__(self) -> None:
        super().__init__(lambda: [0, 0, 0])

    def count(self, group_id: int, size: int, tokens: int, sign: int) -> None:
        totals = self[group_id]
        totals[0] += sign
        totals[1] += sign * size
        totals[2] += sign * max(tokens, 0)

    def save(self) -> None:
        database.execute_many(
            f"UPDATE {_GROUPS} SET entries = entries + %s, bytes = bytes + %s, tokens = tokens + %s WHERE id = %s",
            [(*totals, group_id) for group_id, totals in self.items()],
        )
        shrunk = [(group_id,) for group_id, totals in self.items() if totals[0] < 0]
        database.execute_many(f"DELETE FROM {_GROUPS} WHERE id = %s AND entries = 0", shrunk)


def put_rows(cache: RegisteredCache, reader: Reader, rows: Sequence[Row]) -> None:
    with database.write_transaction():
        rows = [row for row in rows if reader.is_current(row.key, row.stamp)]
        if not rows or not _bump_revision(cache):
            return
        keys, totals = [row.key for row in rows], _Totals()
        shelved = ShelvedUse.objects.filter(cache=cache)
        use = _take_out(cache, keys, totals)
        if shelved.exists():
            shelved = shelved.filter(key__in=keys)
            use.update({key: (hits, last) for key, hits, last in shelved.values_list("key", "hits", "last_used")})
            shelved.delete()
        groups = _group_ids(cache, {row.facets for row in rows})
        first_id = (IndexedEntry.objects.aggregate(last=Max("pk"))["last"] or 0) + 1
        values = []
        for row_id, row in enumerate(rows, first_id):
            group_id = groups[row.facets]
            totals.count(group_id, row.size, row.tokens, 1)
            values.append((row_id, cache.pk, group_id, *row[:8], *use.get(row.key, (0, None))))
        database.execute_many(
            f"INSERT INTO {_ENTRIES} (id, cache_id, group_id, {', '.join(Row._fields[:8])}, hits, last_used) "
            f"VALUES ({', '.join(['%s'] * 13)})",
            values,
        )
        search.insert(cache.pk, enumerate(list(shared_prompts.search_texts(cache, rows)), first_id))
        totals.save()


def remove_rows(cache: RegisteredCache, reader: Reader, keys: Sequence[str]) -> None:
    """Delete the index rows of entries that have gone."""
    with database.write_transaction():
        gone = [key for key in keys if not reader.is_back(key)]
        if gone and _bump_revision(cache):
            totals = _Totals()
            _shelve(cache, _take_out(cache, gone, totals))
            totals.save()


def scrub(cache: RegisteredCache) -> None:
    """Leave no text of rows that have been deleted in the database's files."""
    with database.write_transaction():
        shared_prompts.drop_unused(cache)
    search.compact(cache.pk)
    database.scrub()


def drop(cache: RegisteredCache) -> None:
    for model in (IndexedEntry, Group):
        database.execute_many(f"DELETE FROM {model._meta.db_table} WHERE cache_id = %s", [(cache.pk,)])
    search.drop_table(cache.pk)


def _bump_revision(cache: RegisteredCache) -> bool:
    """False if the cache has been unregistered meanwhile."""
    return bool(RegisteredCache.objects.filter(pk=cache.pk).update(revision=F("revision") + 1))


def _take_out(cache: RegisteredCache, keys: Sequence[str], totals: _Totals) -> dict[str, tuple[int, float | None]]:
    """Delete any rows under `keys`, and return their hits and last use."""
    placeholders = ", ".join(["%s"] * len(keys))
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT id, group_id, size, tokens, key, hits, last_used FROM {_ENTRIES} "
            f"WHERE cache_id = %s AND key IN ({placeholders})",
            [cache.pk, *keys],
        )
        old = cursor.fetchall()
    for _, group_id, size, tokens, *_use in old:
        totals.count(group_id, size, tokens, -1)
    if old:
        database.execute_many(f"DELETE FROM {_ENTRIES} WHERE id = %s", [(row[0],) for row in old])
        search.delete(cache.pk, [row[0] for row in old])
    return {key: (hits, last_used) for *_, key, hits, last_used in old if hits or last_used}


def _shelve(cache: RegisteredCache, use: dict[str, tuple[int, float | None]]) -> None:
    shelved = [ShelvedUse(cache=cache, key=key, hits=hits, last_used=last) for key, (hits, last) in use.items()]
    ShelvedUse.objects.bulk_create(shelved, ignore_conflicts=True)


def _group_ids(cache: RegisteredCache, wanted: set[Facets]) -> dict[Facets, int]:
    groups = Group.objects.filter(cache=cache, day__in={facets.day for facets in wanted})

    def listed() -> dict[Facets, int]:
        return {Facets(*row[1:]): row[0] for row in groups.values_list("pk", *Facets._fields)}

    known = listed()
    new = Group.objects.bulk_create(Group(cache=cache, **facets._asdict()) for facets in wanted - known.keys())
    # SQLite before 3.35 does not say which ids it gave to the rows.
    return listed() if new else known
