"""Turns any location into a store: a path, a bucket, a server's URL, an archive or JSON Lines.

The modules for other tools' formats, archives and servers are slow to import, and most programs need none of them.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from cacheapp.core.errors import BadInput, NotFound, ReadOnly
from cacheapp.formats import harnessr, layout, lookalikes
from cacheapp.formats.interface import Format
from cacheapp.stores import entry_lines, locations
from cacheapp.stores.base import Capabilities, Capability, Store
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.locations import Location
from cacheapp.system import os_errors, writing

if TYPE_CHECKING:
    from cacheapp.stores.archive import Refused

_ARCHIVE = "an archive, which cacheapp reads and never changes"


def open_store(
    location: Location,
    need: Capability = "list",
    *,
    fallback: Location | None = None,
    token: str | None = None,
) -> Store:
    """Open the one cache at a location, or refuse if it cannot do what is needed.

    To be listed, the cache may lie further down in a folder. For
    look-ups and writes it need not exist yet, and for any other change it must be exactly at the location.
    """
    store: Store
    if locations.is_server(location):
        if fallback is not None:
            raise BadInput("A server's cache takes its fallback on the server: cacheapp add --fallback")
        from cacheapp.stores.remote import RemoteStore

        store = RemoteStore(str(location).strip(), os.environ.get("CACHEAPP_TOKEN") if token is None else token)
        return store.require(need)
    root = locations.resolve(location)
    if is_archive(root) or entry_lines.is_json_lines(root):
        if need not in ("list", "look_up"):
            raise ReadOnly(f"{location} is {_ARCHIVE}.")
        return open_source(location).only_cache().require(need)
    root, format = (root, _format_for_programs(root)) if need == "look_up" else _find(root, need, os.fspath(location))
    store = open_files(root, format, fallback)
    if store.fallback and need == "look_up":
        locations.check_place(store.fallback.location)
    return store.require(need)


def open_files(location: Location, format: Format, fallback: Location | None = None) -> FileStore:
    """Open a cache whose format is known."""
    root = locations.resolve(location)
    if not format.is_native:
        from cacheapp.stores.tools import ToolStore

        return ToolStore(root, format)
    return DirectoryStore(root, layout.usual_fallback(root) if fallback is None else locations.resolve(fallback))


def before_team(local: Store, team: Store, *, copies_hits: bool) -> Store:
    """Put a local cache before the team's."""
    from cacheapp.stores.layered import LayeredStore

    if not isinstance(local, DirectoryStore):
        raise BadInput("Before a remote cache stands a local one: give a folder as the cache, and the URL as remote.")
    if team.location == local.location:
        raise BadInput("A cache cannot be its own remote.")
    return LayeredStore(local, team, copies_hits)


@dataclass(frozen=True, slots=True)
class Source:
    """Every cache in or under `top`. Leaving its `with` block deletes the folder that an archive was unpacked in."""

    name: str
    top: str
    caches: list[Store]
    refused: "Iterable[Refused]" = ()
    passed_over: list[Store] = field(default_factory=list)
    """Caches under `top` that are audited on their own."""
    clean_up: Callable[[], object] = lambda: None

    def only_cache(self) -> Store:
        from cacheapp.stores import discovery

        if len(self.caches) > 1 and self.caches[0].location != self.top:
            names = ", ".join(os.path.relpath(each.location, self.top) for each in self.caches[:5])
            raise BadInput(f"{self.name} holds {len(self.caches)} caches ({names}). Name one of them.")
        if not self.caches:
            _require_objects(self.top)
        return self.caches[0] if self.caches else DirectoryStore(discovery.as_new(self.top, self.name).root)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clean_up()


def open_source(location: Location, name: str | None = None) -> Source:
    """Open all the caches at a location. A folder may be a cache, or a project with caches further down, or both."""
    from cacheapp.formats.registry import KNOWN
    from cacheapp.stores import archive, discovery

    name = name or os.fspath(location)
    if locations.is_server(location):
        return Source(name, name, [open_store(location)])
    top = discovery.whole_of(locations.resolve(location))
    is_text = entry_lines.is_json_lines(top) and not discovery.at(top)
    if not (is_text or is_archive(top)):
        if not (locations.in_bucket(top) or os.path.isfile(top)):
            locations.check_existing(top)
        caches: list[Store] = [open_files(*found) for found in discovery.under(top)]
        if not (caches or locations.in_bucket(top)):
            lookalikes.refuse(top, name)
        if not caches and os.path.isfile(top):
            raise BadInput(f"{name} is not a cache in a known format, nor a zip or tar archive. {KNOWN}")
        return Source(name, top, caches)
    lookalikes.refuse(top, name)
    folder, clean_up = writing.temporary_folder()
    try:
        refused: Iterable[Refused] = ()
        if is_text:
            entry_lines.unpack(top, folder, name)
        else:
            refused = archive.unpack(top, folder, name)
        caches = open_source(folder).caches
    except BaseException:
        clean_up()
        raise
    for store in caches:
        store.name, store.refusal, store.usage = name, _ARCHIVE, None
        store.can = Capabilities(list=True, look_up=store.can.look_up)
    return Source(name, folder, caches, refused, clean_up=clean_up)


def is_archive(root: str) -> bool:
    """Whether a resolved path is a zip or a tar, and not a cache that is one file."""
    if not os.path.isfile(root):
        return False
    from cacheapp.stores import archive, discovery

    with os_errors.translated(f"read {root}"):
        return archive.is_archive(root) and not discovery.at(root)


def _format_for_programs(root: str) -> Format:
    """A program may keep its cache in any folder but another tool's."""
    locations.check_place(root)
    if locations.in_bucket(root):
        from cacheapp.stores import s3

        s3.require_installed(root)
    is_ours = os.path.isdir(os.path.join(root, layout.OWN)) and not os.path.isdir(os.path.join(root, layout.TOOL_TRASH))
    if os.path.isdir(root) and not is_ours:
        from cacheapp.stores import discovery

        if (found := discovery.at(root)) and not found[0].format.is_native:
            title = found[0].format.title
            raise BadInput(f"{root} is {title}'s cache, in which cacheapp stores nothing. Choose another folder.")
    return harnessr.FORMAT


def _find(root: str, need: Capability, shown_as: str) -> tuple[str, Format]:
    from cacheapp.stores import discovery

    if need == "write" and not os.path.lexists(root):
        return root, harnessr.FORMAT
    _require_objects(root)
    found, *others = discovery.locate(root)
    if others or (need != "list" and found.format.is_native and found.root != root):
        raise BadInput(f"{shown_as} is not a cache, but holds {found.root}. Name the cache itself.")
    return found


def _require_objects(root: str) -> None:
    """Refuse a prefix with nothing under it, which is far more likely mistyped than an empty cache."""
    if locations.in_bucket(root) and next(locations.bucket_at(root).walk(), None) is None:
        raise NotFound(f"There is nothing under {root}.")
