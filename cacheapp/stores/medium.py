"""What a harnessr cache's files lie on: a disk or a bucket. The store's rules are written once, on top of this."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from io import BufferedReader, FileIO
from itertools import compress
from typing import NamedTuple, Protocol, TypeVar

from cacheapp.core.limits import MAX_BYTES
from cacheapp.stores.reader import Reader

T = TypeVar("T")

BUCKET_SCHEME = "s3://"
AT_ONCE = 16
"""Requests in flight, where each operation is one."""


class Info(NamedTuple):
    """`stamp` changes whenever the file does."""

    size: int
    modified: float
    stamp: int
    is_folder: bool = False
    tag: str = ""
    """In a bucket, its ETag."""


class Staged(NamedTuple):
    """A whole file that has no name yet. `place` gives it one unless that is taken; `replace` always does."""

    place: Callable[[], bool]
    replace: Callable[[], None]
    replace_if: Callable[[Info], bool]
    """Replace the file unless it has changed since this was said of it. Under a lock, it has not."""


class Medium(Protocol):
    """Paths are relative to the cache, with forward slashes. No operation passes through a link.

    A change is durable when its call returns. A failure is `OSError` or `Unavailable`.
    """

    root: str
    is_on_disk: bool
    """Whether it has a lock, and folders whose times show a change."""

    def reader(self, folder: str = "") -> Reader:
        """List the entries of the cache, or of a folder in it that is laid out as a cache."""

    def exists(self) -> bool: ...

    def info(self, path: str) -> Info | None: ...

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes | None:
        """A file's bytes, or None if nothing is there. Raises `Unusable` for a link, or a file past the limit."""

    def open(self, path: str, limit: int) -> BufferedReader | None:
        """As `read`, for a file that is too large to hold in memory."""

    def files(self, folder: str, prefix: str = "") -> dict[str, Info]:
        """What a folder holds, as far as its names start with `prefix`."""

    def folders(self, folder: str) -> list[str]: ...

    def staged(self, path: str, chunks: Iterable[bytes], *, sync: bool = True) -> AbstractContextManager[Staged]: ...

    def open_to_append(self, path: str) -> FileIO:
        """Only where `is_on_disk`."""

    def move(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """Move files from one folder to another. Returns the names of those that were there, and unchanged."""

    def copy(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """Overwrites nothing. Returns the names that were free in `target`."""

    def delete(self, names: Sequence[str], folder: str) -> None: ...

    def delete_folder(self, folder: str) -> None: ...

    def drop_if_empty(self, folder: str) -> None:
        """Remove a folder that holds nothing but empty folders."""

    def disk_bytes(self, folder: str = "") -> int:
        """The space that a folder takes. By default, that of the entries and of our own folder."""

    def locked(self) -> AbstractContextManager[None]:
        """Orders changes across processes, where the medium can."""

    def run_under_lock(self, work: Callable[[], T]) -> T:
        """Run a short piece of work as if inside `locked`."""


def filter_concurrently(test: Callable[[str], bool], names: Sequence[str]) -> list[str]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(compress(names, pool.map(test, names)))
