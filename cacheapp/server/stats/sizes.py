"""What a registered cache takes on its disk. Measuring looks at every file, so the last measure is kept."""

from contextlib import suppress

from cacheapp.core.errors import Unavailable
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.stores.file_store import DiskUse

_SMALL_BYTES = 20_000_000


def measure(cache: RegisteredCache) -> DiskUse:
    use = cache.store.disk_use()
    if (cache.disk_bytes, cache.trash_bytes) != (use.total, use.trash):
        cache.disk_bytes, cache.trash_bytes = use.total, use.trash
        RegisteredCache.objects.filter(pk=cache.pk).update(disk_bytes=use.total, trash_bytes=use.trash)
    return use


def measure_if_small(cache: RegisteredCache) -> None:
    """Measure now if nobody would notice the wait. The rest is left to the watcher."""
    with suppress(Unavailable):
        if cache.store.is_on_disk and (cache.disk_bytes or 0) < _SMALL_BYTES and indexer.is_small(cache):
            measure(cache)
