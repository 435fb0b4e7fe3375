"""Binds a confirmation to the entries that it counted."""

import hashlib
import zlib
from collections.abc import Iterable

from cacheapp.server import database
from cacheapp.server.models import CountedKeys, RegisteredCache

_KEPT = 10


def selection_digest(keys: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(keys)).encode()).hexdigest()


def remember(cache: RegisteredCache, keys: Iterable[str]) -> str:
    """Keep the keys that a page has counted. Returns their digest, which its form sends back."""
    text = " ".join(sorted(keys)).encode()
    seal, own = hashlib.sha256(text).hexdigest(), CountedKeys.objects.filter(cache=cache)
    if not own.filter(seal=seal).exists():
        packed = zlib.compress(text, 1)
        with database.write_transaction():
            own.filter(pk__in=list(own.order_by("-pk").values_list("pk", flat=True)[_KEPT - 1 :])).delete()
            CountedKeys.objects.create(cache=cache, seal=seal, keys=packed)
    return seal


def recall(cache: RegisteredCache, seal: str) -> list[str] | None:
    """The keys that were counted. None if many other questions have been asked since."""
    found = CountedKeys.objects.filter(cache=cache, seal=seal).first()
    return zlib.decompress(found.keys).decode().split() if found else None
