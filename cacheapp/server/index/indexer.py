"""Brings a cache's index into line with its directory, reading only the files that have changed."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import islice

from django.db import connection
from django.utils import timezone

from cacheapp.audit import inspection
from cacheapp.core.errors import CacheappError
from cacheapp.core.keyset import KeySet
from cacheapp.core.limits import MIB
from cacheapp.core.progress import Progress, no_progress
from cacheapp.formats import layout
from cacheapp.server import database
from cacheapp.server.index import search, tables
from cacheapp.server.index.rows import Row, RowBatch, read_rows
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.recordings import steps
from cacheapp.stores import locations
from cacheapp.stores.base import Store
from cacheapp.stores.reader import WHOLE, Reader, batches
from cacheapp.system import os_errors
from cacheapp.system.parallel import parallel_map

BATCH = 1_000
_WORTH_SHOWING = 1_000
_TRANSACTION_ROWS, _TRANSACTION_TEXT = 4_000, 6 * MIB


def sync(cache: RegisteredCache, shards: Sequence[str] = (WHOLE,), progress: Progress = no_progress) -> int:
    """Index the shards' changes, and return how many there were. Raises `Unavailable` for a missing folder."""
    cache.store.require_present()
    row, shards = RegisteredCache.objects.filter(pk=cache.pk), layout.SHARDS if WHOLE in shards else shards
    with (
        database.advisory_lock(database.INDEXING, cache.pk),
        os_errors.translated(f"index {cache.path}"),
        cache.store.reader() as reader,
    ):
        pinned = _bound_to_folder(cache)
        if cache.indexing:
            steps.match_by_text(cache)
        # Counting first, and listing again shard by shard, keeps a million keys out of memory.
        pending = {shard: count for shard in shards if (count := sum(map(len, _differences(cache, reader, shard))))}
        total, done = sum(pending.values()), 0

        def advance(count: int) -> None:
            nonlocal done
            # Others index and remove entries meanwhile, so the count alone cannot say when the work has ended.
            done = min(total - 1, done + count)
            progress(done, total)

        if total >= _WORTH_SHOWING:
            row.update(indexed_at=None)
        if total:
            advance(0)
        work = _row_batches(cache, reader, _keys_to_read(cache, pinned, reader, pending, advance))
        names = IndexedEntry._meta.db_table, search.table(cache.pk)
        bulk = database.bulk_load(*names) if total >= _WORTH_SHOWING else nullcontext()
        with bulk, closing(parallel_map(read_rows, work, entries=total)) as results:
            for rows in _transactions(results):
                tables.put_rows(cache, reader, rows)
                advance(len(rows))
        gaps = " ".join(inspection.gaps(reader)[:3])
        if total or cache.indexing or cache.index_error or gaps != cache.index_gaps:
            folder = pinned.folder_id if cache.groups.exists() else ""
            row.update(indexed_at=timezone.now(), folder_id=folder, index_error="", index_gaps=gaps)
            with suppress(RegisteredCache.DoesNotExist):
                cache.refresh_from_db()
    if total:
        progress(total, total)
    return total


@contextmanager
def first_load(cache: RegisteredCache) -> Iterator[Callable[[list[Row]], None]]:
    """Take the rows of an empty index from someone else's reading. A `sync` must follow, to finish the index."""
    waiting: list[Row] = []
    length = 0

    def add(rows: list[Row], *, is_last: bool = False) -> None:
        nonlocal length
        waiting.extend(rows)
        length += sum(row.length for row in rows)
        if is_last or len(waiting) >= _TRANSACTION_ROWS or length >= _TRANSACTION_TEXT:
            tables.put_rows(cache, reader, waiting)
            waiting.clear()
            length = 0

    with (
        database.advisory_lock(database.INDEXING, cache.pk),
        cache.store.reader() as reader,
        database.bulk_load(IndexedEntry._meta.db_table, search.table(cache.pk)),
    ):
        yield add
        add([], is_last=True)


def _bound_to_folder(cache: RegisteredCache) -> Store:
    """A copy of the store for which only the folder that is there now counts as present."""
    pinned, here = copy.copy(cache.store), locations.folder_id(cache.path)
    # `cache` may be out of date.
    pinned.folder_id = RegisteredCache.objects.filter(pk=cache.pk).values_list("folder_id", flat=True).first() or ""
    pinned.require_present()
    pinned.folder_id = here
    return pinned


def due_shards(cache: RegisteredCache) -> set[str]:
    """The shards in which an entry must be read again, although nothing has changed."""
    due = IndexedEntry.objects.filter(cache=cache, recheck__isnull=False, recheck__lte=time.time())
    return {key[:2] for key in due.values_list("key", flat=True)[:10_000]}


def next_recheck(cache: RegisteredCache) -> float | None:
    waiting = IndexedEntry.objects.filter(cache=cache, recheck__isnull=False)
    return waiting.order_by("recheck").values_list("recheck", flat=True).first()


def sync_if_small(cache: RegisteredCache) -> None:
    """Index a small cache now, so that it is whole when first shown. The rest is left to the watcher."""
    with suppress(CacheappError):
        if is_small(cache):
            sync(cache)


def is_small(cache: RegisteredCache, most: int = _WORTH_SHOWING) -> bool:
    """Whether a cache has few entries: by default, so few that reading them all is not noticed."""
    with suppress(OSError, CacheappError), cache.store.reader() as reader:
        return next(islice(reader.all_keys(), most, None), None) is None
    return False


def refresh(cache: RegisteredCache, keys: Iterable[str]) -> None:
    """Index these keys now, whether their files are new, changed or gone."""
    if cache.store.why_missing():
        return
    with cache.store.reader() as reader:
        for batch in batched(KeySet.of(keys)):
            present = reader.held(batch)
            if gone := sorted(set(batch).difference(present)):
                tables.remove_rows(cache, reader, gone)
            for rows in _transactions(map(read_rows, _row_batches(cache, reader, present))):
                tables.put_rows(cache, reader, rows)
            if present and not cache.folder_id:
                RegisteredCache.objects.filter(pk=cache.pk).update(folder_id=locations.folder_id(cache.path))


def batched(keys: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(keys)
    while batch := list(islice(rest, BATCH)):
        yield batch


def _indexed(cache: RegisteredCache, shard: str) -> dict[str, int | None]:
    """Stamps by key. That of an entry that is due to be read again matches no file's."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT key, CASE WHEN recheck <= %s THEN NULL ELSE stamp END FROM {IndexedEntry._meta.db_table} "
            "WHERE cache_id = %s AND key BETWEEN %s AND %s",
            [time.time(), cache.pk, shard, shard + "g"],
        )
        return dict(cursor.fetchall())


def _differences(cache: RegisteredCache, reader: Reader, shard: str) -> tuple[list[str], list[str]]:
    """The keys to read, and the keys that have gone."""
    indexed = _indexed(cache, shard)
    if not indexed:
        return reader.keys(shard), []
    changed = [key for key, stamp in reader.stamps(shard).items() if indexed.pop(key, None) != stamp or stamp is None]
    # What a half-written file lacks has not gone.
    return sorted(changed), [] if reader.unfinished else list(indexed)


def _keys_to_read(
    cache: RegisteredCache, pinned: Store, reader: Reader, shards: Iterable[str], removed: Callable[[int], None]
) -> Iterator[str]:
    """Yield the keys that are new or changed, and drop the rows of those that have gone."""
    for shard in shards:
        changed, gone = _differences(cache, reader, shard)
        if gone:
            # A disk that is unmounted in mid-scan must not look like a cache that was emptied.
            pinned.require_present()
        for batch in batched(gone):
            tables.remove_rows(cache, reader, batch)
            removed(len(batch))
        yield from changed


def _row_batches(cache: RegisteredCache, reader: Reader, keys: Iterable[str]) -> Iterator[RowBatch]:
    for batch in batches(reader.pending(keys)):
        yield RowBatch(batch, steps.by_key(cache, [each.key for each in batch]))


def _transactions(results: Iterable[tuple[list[Row], RowBatch | None]]) -> Iterator[list[Row]]:
    """Group rows into transactions. Large ones are cheaper, but other writers wait for each."""
    waiting: list[Row] = []
    length = 0
    for rows, rest in results:
        while True:
            waiting += rows
            length += sum(row.length for row in rows)
            if len(waiting) >= _TRANSACTION_ROWS or length >= _TRANSACTION_TEXT:
                yield waiting
                waiting, length = [], 0
            if rest is None:
                break
            rows, rest = read_rows(rest)
    if waiting:
        yield waiting
