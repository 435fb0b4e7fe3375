"""What a harnessr cache's files lie on. The rules of the store are written once, on top of this."""

from cacheapp.stores.media.base import Medium
from cacheapp.stores.media.disk import Disk


def at(root: str) -> Medium:
    return Disk(root)
