"""Opens what a user points at, a folder or an archive, and finds the caches in it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cacheapp import files
from cacheapp.audit import archive
from cacheapp.audit.findings import Finding
from cacheapp.core.errors import BadInput
from cacheapp.stores import layout, sums


@dataclass(frozen=True, slots=True)
class Source:
    """`caches` are the folders in or under `top` that hold entries. `refused` is what was not unpacked."""

    name: str
    top: str
    caches: list[str]
    refused: list[Finding] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """Caches under `top` that are audited on their own."""

    def only_cache(self) -> str:
        if len(self.caches) > 1 and self.caches[0] != self.top:
            names = ", ".join(os.path.relpath(root, self.top) for root in self.caches[:5])
            raise BadInput(f"{self.name} holds {len(self.caches)} caches ({names}). Name one folder.")
        return self.caches[0] if self.caches else self.top


def folder_source(root: str, name: str | None = None) -> Source:
    """The folder may be a cache, or a project with caches further down, or both."""
    layout.check_existing(root)
    return Source(name or root, root, find_caches(root))


@contextmanager
def open_source(path: str) -> Iterator[Source]:
    """An archive is unpacked into a private temporary folder, which is gone afterwards."""
    place = layout.resolve(path)
    with files.explained(f"read {path}"):
        is_file = os.path.isfile(place)
        if is_file and not archive.is_archive(place):
            raise BadInput(f"{path} is not a cache folder, nor a zip or tar archive.")
    if not is_file:
        yield folder_source(place, path)
        return
    with tempfile.TemporaryDirectory(prefix="cacheapp-") as folder:
        refused = archive.unpack(place, folder, path)
        yield Source(path, folder, find_caches(folder), refused)


def holds_cache(root: str) -> bool:
    """A shard that we may not list counts, so that the audit reports it."""
    try:
        return any(layout.entry_files(root, shard) for shard in layout.shards(root))
    except PermissionError:
        return True


def find_caches(top: str) -> list[str]:
    found = []
    for folder, subfolders, _ in os.walk(top):
        is_cache = any(map(layout.is_shard, subfolders)) and holds_cache(folder)
        if is_cache or (layout.OWN in subfolders and _lists_entries(folder)):
            found.append(folder)
        subfolders[:] = sorted(
            name for name in subfolders if name not in (layout.OWN, ".git") and not (is_cache and layout.is_shard(name))
        )
    return found


def _lists_entries(root: str) -> bool:
    """A frozen cache whose entries have all gone is still a cache, and one that has drifted."""
    listed = files.status(sums.path(root))
    return bool(listed and listed.st_size)
