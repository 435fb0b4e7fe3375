"""What a harnessr cache's files lie on. The rules of the store are written once, on top of this."""

from typing import TYPE_CHECKING

from cacheapp.core.errors import Unavailable
from cacheapp.stores import layout
from cacheapp.stores.media.base import Medium
from cacheapp.stores.media.disk import Disk

if TYPE_CHECKING:
    from cacheapp.stores.media.bucket import Bucket


def at(root: str) -> Medium:
    if not layout.in_bucket(root):
        return Disk(root)
    return bucket_at(root)


def bucket_at(root: str) -> "Bucket":
    try:
        from cacheapp.stores.media.bucket import Bucket
    except ModuleNotFoundError:
        raise Unavailable(f'{root} needs the `s3` extra. In the checkout: pip install ".[s3]"') from None
    return Bucket(root)
