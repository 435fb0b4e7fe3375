"""Browse, share and audit caches of LLM replies.

The names here are the whole public Python API. Importing them loads no Django and writes nothing.
"""

from cacheapp.client.cache import Cache, Stats
from cacheapp.client.cautions import CacheWarning, LegacyKeyWarning
from cacheapp.core.canonical import canonical_key
from cacheapp.core.errors import AccessDenied, BadInput, CacheappError, CacheMiss, Frozen, NotFound, Unavailable
from cacheapp.core.reply import Reply, Usage
from cacheapp.core.request import Request

__all__ = [
    "AccessDenied",
    "BadInput",
    "Cache",
    "CacheMiss",
    "CacheWarning",
    "CacheappError",
    "Frozen",
    "LegacyKeyWarning",
    "NotFound",
    "Reply",
    "Request",
    "Stats",
    "Unavailable",
    "Usage",
    "canonical_key",
]
