"""Binds a confirmation to the entries that it counted."""

import hashlib
import zlib
from collections.abc import Collection, Iterable

from django.db.models import Max

from cacheapp.core.keyset import KeySet
from cacheapp.server import database
from cacheapp.server.index import indexer
from cacheapp.server.models import CountedKeys, RegisteredCache

_KEPT = 10


def selection_digest(keys: Iterable[str]) -> str:
    running = hashlib.sha256()
    for key in KeySet.of(keys):
        running.update(f"{key} ".encode())
    return running.hexdigest()


def remember(cache: RegisteredCache, keys: Collection[str]) -> None:
    """Keep the keys that a page has counted, under their digest, which its form sends back."""
    digest, own = selection_digest(keys), CountedKeys.objects.filter(cache=cache)
    if not own.filter(digest=digest).exists():
        with database.write_transaction():
            older = own.values("digest").annotate(last=Max("pk")).order_by("-last")[_KEPT - 1 :]
            own.filter(digest__in=[each["digest"] for each in older]).delete()
            for part in indexer.batched(KeySet.of(keys)):
                CountedKeys.objects.create(cache=cache, digest=digest, keys=zlib.compress(" ".join(part).encode(), 1))


def recall(cache: RegisteredCache, digest: str) -> KeySet | None:
    """The keys that were counted. None if many other questions have been asked since."""
    parts = CountedKeys.objects.filter(cache=cache, digest=digest).values_list("keys", flat=True)
    keys = KeySet(key for part in parts.iterator(50) for key in zlib.decompress(part).decode().split())
    return keys if selection_digest(keys) == digest else None
