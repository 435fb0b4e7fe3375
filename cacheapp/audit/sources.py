"""Opens what a user points at, a folder, a file or an archive, and finds the caches in it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cacheapp import files
from cacheapp.audit import archive
from cacheapp.audit.findings import Finding
from cacheapp.core.errors import BadInput
from cacheapp.stores import discovery, layout
from cacheapp.stores.discovery import Found


@dataclass(frozen=True, slots=True)
class Source:
    """`caches` are those in or under `top`. `refused` is what was not unpacked."""

    name: str
    top: str
    caches: list[Found]
    refused: list[Finding] = field(default_factory=list)
    passed_over: list[Found] = field(default_factory=list)
    """Caches under `top` that are audited on their own."""

    def only_cache(self) -> Found:
        if len(self.caches) > 1 and self.caches[0].root != self.top:
            names = ", ".join(os.path.relpath(found.root, self.top) for found in self.caches[:5])
            raise BadInput(f"{self.name} holds {len(self.caches)} caches ({names}). Name one of them.")
        return self.caches[0] if self.caches else discovery.as_new(self.top, self.name)


@contextmanager
def open_source(path: str, name: str | None = None) -> Iterator[Source]:
    """A folder may be a cache, or a project with caches further down, or both.

    An archive is unpacked into a private temporary folder, which is gone afterwards.
    """
    place = discovery.whole_of(layout.resolve(path))
    name = name or path
    if layout.in_bucket(place):
        yield Source(name, place, discovery.at(place))
    elif not os.path.isfile(place):
        layout.check_existing(place)
        yield Source(name, place, discovery.under(place))
    elif found := discovery.at(place):
        yield Source(name, place, found)
    else:
        with files.explained(f"read {name}"):
            if not archive.is_archive(place):
                raise BadInput(f"{name} is not a cache in a known format, nor a zip or tar archive. {discovery.KNOWN}")
        with tempfile.TemporaryDirectory(prefix="cacheapp-") as folder:
            refused = archive.unpack(place, folder, name)
            yield Source(name, folder, discovery.under(folder), refused)
