"""Brings a cache's index into line with its directory, reading only the files that have changed."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from itertools import islice

from django.db import connection
from django.utils import timezone

from cacheapp import files
from cacheapp.audit import inspection
from cacheapp.core.errors import CacheappError
from cacheapp.core.limits import MIB
from cacheapp.core.progress import Progress, no_progress
from cacheapp.cores import spread
from cacheapp.server.models import Cache, IndexedEntry
from cacheapp.server.services import database, presence, steps
from cacheapp.server.services.index import search, writing
from cacheapp.server.services.index.rows import Job, Row, read_rows
from cacheapp.stores import layout
from cacheapp.stores.readers import WHOLE, Reader, batches

BATCH = 1_000
_WORTH_SHOWING = 1_000
_TRANSACTION_ROWS, _TRANSACTION_TEXT = 4_000, 6 * MIB


def sync(cache: Cache, shards: Sequence[str] = (WHOLE,), progress: Progress = no_progress) -> int:
    """Returns how many entries were added, changed or removed. Raises `Unavailable` for a missing folder."""
    presence.require(cache)
    row, shards = Cache.objects.filter(pk=cache.pk), layout.SHARDS if WHOLE in shards else shards
    with database.alone(database.INDEXING, cache.pk), files.explained(f"index {cache.path}"), cache.reader() as reader:
        pin = presence.pinned(cache)
        # Counting first, and listing again shard by shard, keeps a million keys out of memory.
        pending = {shard: count for shard in shards if (count := sum(map(len, _differences(cache, reader, shard))))}
        total, done = sum(pending.values()), 0

        def advance(count: int) -> None:
            nonlocal done
            # Others index and remove entries meanwhile, so the count alone cannot say when the work has ended.
            done = min(total - 1, done + count)
            if total >= _WORTH_SHOWING:
                row.update(index_done=done, index_total=total)
            progress(done, total)

        if total:
            advance(0)
        jobs = _jobs(cache, reader, _keys_to_read(pin, reader, pending, advance))
        tables = IndexedEntry._meta.db_table, search.table(cache.pk)
        bulk = database.bulk_load(*tables) if total >= _WORTH_SHOWING else nullcontext()
        with bulk, closing(spread(read_rows, jobs, entries=total)) as results:
            for rows in _transactions(results):
                writing.put_rows(cache, reader, rows)
                advance(len(rows))
        gaps = " ".join(inspection.gaps(reader)[:3])
        if total or cache.indexing or cache.index_error or gaps != cache.index_gaps:
            folder = pin.folder_id if cache.groups.exists() else ""
            finished = {"index_done": 0, "index_total": 0, "index_error": "", "index_gaps": gaps}
            row.update(indexed_at=timezone.now(), folder_id=folder, **finished)
            with suppress(Cache.DoesNotExist):
                cache.refresh_from_db()
    if total:
        progress(total, total)
    return total


def due_shards(cache: Cache) -> set[str]:
    """Where an entry must be read again, although nothing has changed."""
    due = IndexedEntry.objects.filter(cache=cache, recheck__isnull=False, recheck__lte=time.time())
    return {key[:2] for key in due.values_list("key", flat=True)[:10_000]}


def sync_if_small(cache: Cache) -> None:
    """So that a small cache is whole when first shown. A large one, and any failure, is the watcher's."""
    with suppress(CacheappError):
        if is_small(cache):
            sync(cache)


def is_small(cache: Cache, most: int = _WORTH_SHOWING) -> bool:
    """By default, whether reading all of it takes less time than a person would notice."""
    with suppress(OSError, CacheappError), cache.reader() as reader:
        return next(islice(reader.all_keys(), most, None), None) is None
    return False


def refresh(cache: Cache, keys: Iterable[str]) -> None:
    """Index these keys now, whether their files are new, changed or gone."""
    if not cache.registered or presence.why_missing(cache):
        return
    with cache.reader() as reader:
        for batch in batched(sorted(keys)):
            present = reader.held(batch)
            if gone := sorted(set(batch).difference(present)):
                writing.remove_rows(cache, reader, gone)
            for rows in _transactions(map(read_rows, _jobs(cache, reader, present))):
                writing.put_rows(cache, reader, rows)
            if present and not cache.folder_id:
                Cache.objects.filter(pk=cache.pk).update(folder_id=presence.folder_id(cache.path))


def batched(keys: Sequence[str]) -> Iterator[list[str]]:
    return (list(keys[start : start + BATCH]) for start in range(0, len(keys), BATCH))


def _indexed(cache: Cache, shard: str) -> dict[str, int | None]:
    """Stamps by key. That of an entry that is due to be read again matches no file's."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT key, CASE WHEN recheck <= %s THEN NULL ELSE stamp END FROM {IndexedEntry._meta.db_table} "
            "WHERE cache_id = %s AND key BETWEEN %s AND %s",
            [time.time(), cache.pk, shard, shard + "g"],
        )
        return dict(cursor.fetchall())


def _differences(cache: Cache, reader: Reader, shard: str) -> tuple[list[str], list[str]]:
    """The keys to read, and the keys that have gone."""
    indexed = _indexed(cache, shard)
    if not indexed:
        return reader.keys(shard), []
    changed = [key for key, stamp in reader.stamps(shard).items() if indexed.pop(key, None) != stamp or stamp is None]
    # What a half-written file lacks has not gone.
    return sorted(changed), [] if reader.unfinished else list(indexed)


def _keys_to_read(cache: Cache, reader: Reader, shards: Iterable[str], removed: Callable[[int], None]) -> Iterator[str]:
    """The rows of entries that have gone are dropped on the way."""
    for shard in shards:
        changed, gone = _differences(cache, reader, shard)
        if gone:
            # A disk that is unmounted in mid-scan must not look like a cache that was emptied.
            presence.require(cache)
        for batch in batched(gone):
            writing.remove_rows(cache, reader, batch)
            removed(len(batch))
        yield from changed


def _jobs(cache: Cache, reader: Reader, keys: Iterable[str]) -> Iterator[Job]:
    for batch in batches(reader.pending(keys)):
        yield Job(batch, steps.by_key(cache, [each.key for each in batch]))


def _transactions(results: Iterable[tuple[list[Row], Job | None]]) -> Iterator[list[Row]]:
    """A commit writes every page that it touched, so large ones are cheaper. Other writers wait for each, though."""
    waiting: list[Row] = []
    length = 0
    for rows, rest in results:
        while True:
            waiting += rows
            length += sum(len(row.text) for row in rows)
            if len(waiting) >= _TRANSACTION_ROWS or length >= _TRANSACTION_TEXT:
                yield waiting
                waiting, length = [], 0
            if rest is None:
                break
            rows, rest = read_rows(rest)
    if waiting:
        yield waiting
