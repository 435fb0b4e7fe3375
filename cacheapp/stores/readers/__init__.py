"""Lists and reads the entries of a cache of any format. A reader changes nothing."""

from cacheapp.formats import harnessr
from cacheapp.stores import layout
from cacheapp.stores.readers.base import WHOLE, Pending, Reader, batches
from cacheapp.stores.readers.bucket import BucketReader
from cacheapp.stores.readers.folder import FolderReader

__all__ = ["WHOLE", "Pending", "Reader", "batches", "open_reader"]


def open_reader(root: str, format: str = harnessr.NAME) -> Reader:
    """A reader may list the cache once and keep that view, so open one for each piece of work."""
    if format == harnessr.NAME:
        return BucketReader(root) if layout.in_bucket(root) else FolderReader(root)
    from cacheapp.stores.readers.tool import ToolReader  # The client never needs the other tools' parsers.

    return ToolReader(root, format)
