"""Browse, share and audit caches of LLM replies.

The names here are the whole public Python API. Importing them loads no Django and writes nothing.
"""

from typing import TYPE_CHECKING

from cacheapp.client.cache import Cache, Stats
from cacheapp.client.run import Run
from cacheapp.client.warning import CacheWarning, LegacyKeyWarning
from cacheapp.core.errors import AccessDenied, BadInput, CacheappError, CacheMiss, Frozen, NotFound, Pinned, Unavailable
from cacheapp.core.keys.skill_bench import canonical_key
from cacheapp.core.reply import Reply, Usage
from cacheapp.core.request import Request

if TYPE_CHECKING:
    from cacheapp.client.transports import AsyncCacheTransport, CacheTransport

__all__ = [
    "AccessDenied",
    "AsyncCacheTransport",
    "BadInput",
    "Cache",
    "CacheMiss",
    "CacheTransport",
    "CacheWarning",
    "CacheappError",
    "Frozen",
    "LegacyKeyWarning",
    "NotFound",
    "Pinned",
    "Reply",
    "Request",
    "Run",
    "Stats",
    "Unavailable",
    "Usage",
    "canonical_key",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        """The transports load httpx and httpx2, which most programs that import cacheapp do not need."""
        if name not in __all__:
            raise AttributeError(f"module 'cacheapp' has no attribute {name!r}")
        from cacheapp.client import transports

        return getattr(transports, name)
