"""Brings a cache's index into line with its directory, reading only the files that have changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice

from django.db import connection
from django.utils import timezone

from cacheapp import files
from cacheapp.audit.inspection import Progress, no_progress, spread
from cacheapp.core.errors import CacheappError
from cacheapp.server.models import Cache, IndexedEntry
from cacheapp.server.services import presence, steps
from cacheapp.server.services.index import writing
from cacheapp.server.services.index.rows import Job, Row, read_rows
from cacheapp.stores import layout

BATCH = 1_000
_WORTH_SHOWING = 1_000


def sync(cache: Cache, shards: Sequence[str] = layout.SHARDS, progress: Progress = no_progress) -> int:
    """Returns how many entries were added, changed or removed. Raises `Unavailable` for a missing folder."""
    presence.require(cache)
    row = Cache.objects.filter(pk=cache.pk)
    with files.explained(f"index {cache.path}"):
        # Counting first, and listing again shard by shard, keeps a million keys out of memory.
        pending = {shard: count for shard in shards if (count := _count_differences(cache, shard))}
        total, done = sum(pending.values()), 0
        if total >= _WORTH_SHOWING:
            row.update(index_done=0, index_total=total)
        with _large_page_cache(total), closing(spread(read_rows, _jobs(cache, pending), entries=total)) as results:
            for result in results:
                done = min(total, done + _store(cache, *result))
                if total >= _WORTH_SHOWING:
                    row.update(index_done=done)
                progress(done, total)
        if total or cache.indexing or cache.index_error:
            folder = presence.folder_id(cache.path) if cache.groups.exists() else ""
            row.update(indexed_at=timezone.now(), index_done=0, index_total=0, index_error="", folder_id=folder)
            with suppress(Cache.DoesNotExist):
                cache.refresh_from_db()
    return total


def sync_if_small(cache: Cache) -> None:
    """So that a small cache is whole when first shown. A large one, and any failure, is the watcher's."""
    with suppress(CacheappError):
        if is_small(cache):
            sync(cache)


def is_small(cache: Cache) -> bool:
    """Whether reading all of it takes less time than a person would notice."""
    with suppress(OSError):
        return next(islice(layout.all_keys(cache.path), _WORTH_SHOWING, None), None) is None
    return False


def refresh(cache: Cache, keys: Iterable[str]) -> None:
    """Index these keys now, whether their files are new, changed or gone."""
    if not cache.registered or presence.why_missing(cache):
        return
    for batch in batched(sorted(keys)):
        present = [key for key in batch if cache.store.holds(key)]
        if len(present) < len(batch):
            writing.remove_rows(cache, batch)
        if present:
            _store(cache, *read_rows(Job(cache.path, present, steps.by_key(cache, present))))
            if not cache.folder_id:
                Cache.objects.filter(pk=cache.pk).update(folder_id=presence.folder_id(cache.path))


def batched(keys: Sequence[str]) -> Iterator[list[str]]:
    return (list(keys[start : start + BATCH]) for start in range(0, len(keys), BATCH))


def _indexed(cache: Cache, shard: str) -> dict[str, int]:
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT key, stamp FROM {IndexedEntry._meta.db_table} WHERE cache_id = %s AND key BETWEEN %s AND %s",
            [cache.pk, shard, shard + "g"],
        )
        return dict(cursor.fetchall())


def _differences(cache: Cache, shard: str) -> tuple[list[str], list[str]]:
    """The keys to read, and the keys that have gone."""
    indexed, changed = _indexed(cache, shard), []
    for key, file in layout.entry_files(cache.path, shard).items():
        stamp = indexed.pop(key, None)
        if stamp is None or stamp != files.stamp_of(file.path):
            changed.append(key)
    return sorted(changed), list(indexed)


def _count_differences(cache: Cache, shard: str) -> int:
    return sum(map(len, _differences(cache, shard)))


def _jobs(cache: Cache, shards: Iterable[str]) -> Iterator[Job]:
    waiting: list[str] = []
    for shard in shards:
        changed, gone = _differences(cache, shard)
        if gone:
            # A disk that is unmounted in mid-scan must not look like a cache that was emptied.
            presence.require(cache)
        for batch in batched(gone):
            writing.remove_rows(cache, batch)
        waiting += changed
        while len(waiting) >= BATCH:
            batch, waiting = waiting[:BATCH], waiting[BATCH:]
            yield Job(cache.path, batch, steps.by_key(cache, batch))
    if waiting:
        yield Job(cache.path, waiting, steps.by_key(cache, waiting))


def _store(cache: Cache, rows: list[Row], rest: Job | None) -> int:
    count = len(rows)
    writing.put_rows(cache, rows)
    while rest:
        rows, rest = read_rows(rest)
        writing.put_rows(cache, rows)
        count += len(rows)
    return count


@contextmanager
def _large_page_cache(entries: int) -> Iterator[None]:
    """Rows arrive in key order, which is random order for every other index on them."""
    if entries < _WORTH_SHOWING:
        yield
        return
    with connection.cursor() as cursor:
        (usual,) = cursor.execute("PRAGMA cache_size").fetchone()
        cursor.execute("PRAGMA cache_size=-48000")
        try:
            yield
        finally:
            cursor.execute(f"PRAGMA cache_size={usual:d}")
