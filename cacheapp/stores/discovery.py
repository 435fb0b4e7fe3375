"""Tells the format of what a user points at, and finds the caches in a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cacheapp import files
from cacheapp.core.errors import BadInput
from cacheapp.formats import diskcache, harnessr
from cacheapp.formats.tools import TOOLS
from cacheapp.stores import layout, media, sums
from cacheapp.stores.readers import Reader, open_reader

TITLES = {harnessr.NAME: "harnessr"} | {name: tool.title for name, tool in TOOLS.items()}
KNOWN = f"The formats that cacheapp knows are {', '.join(TITLES.values())}."

_MAY_BE_A_CACHE = re.compile(r"(?i).*\.(db|sqlite3?)|cache.*\.json", re.DOTALL).fullmatch
_NEAR_LEVELS, _NEAR_FOLDERS = 3, 5_000


class Found(NamedTuple):
    root: str
    format: str = harnessr.NAME

    def open(self) -> Reader:
        return open_reader(self.root, self.format)


def at(path: str) -> list[Found]:
    """The caches that are exactly this folder or file. One folder can be in several formats at once."""
    if layout.in_bucket(path):
        return [Found(path)] if next(open_reader(path).all_keys(), None) or sums.is_frozen(path) else []
    found = [Found(path)] if _is_harnessr(path) else []
    for tool in TOOLS.values():
        with suppress(OSError):
            found += [Found(path, tool.name)] if tool.recognise(path) else []
    return found


def check_existing(root: str) -> None:
    """Refuse a place whose entries cannot be listed."""
    if layout.in_bucket(root):
        at(root)
    else:
        layout.check_existing(root)


def whole_of(path: str) -> str:
    """The cache that a file or folder is a part of, such as DSPy's for `003/cache.db`. Or else the path itself."""
    if os.path.basename(path) == diskcache.DATABASE and os.path.isfile(path) and not at(path):
        path = os.path.dirname(path)
    parent, name = os.path.split(path)
    with suppress(OSError):
        return parent if any(tool.owns(parent, name) and tool.recognise(parent) for tool in TOOLS.values()) else path
    return path


def under(top: str) -> list[Found]:
    """Every cache in or under a folder."""
    caches: list[Found] = []
    covered = {top: frozenset[str]()}
    for folder, subfolders, names in _walk(top):
        parts = covered.pop(folder)
        here = [found for found in _at_or_in(folder, subfolders, names) if found.format not in parts]
        caches += here
        # A cache's own folders are searched too: a sender can put a second cache anywhere.
        for name in subfolders:
            owners = (TOOLS[each.format] for each in here if each.format in TOOLS and _owns(each, name))
            covered[os.path.join(folder, name)] = parts.union(*(tool.parts_look_like for tool in owners))
    return caches


def locate(path: str) -> list[Found]:
    """What to register for a path: the cache there, or those just below it, or a new one in an empty folder."""
    if layout.in_bucket(path):
        return at(path) or _near_in_bucket(path) or [Found(path)]
    path = whole_of(path)
    if not os.path.isfile(path):
        layout.check_existing(path)
    return at(path)[:1] or _near(path) or [as_new(path)]


def as_new(path: str, shown_as: str | None = None) -> Found:
    """A place with no entries is a harnessr cache if it has been one, or holds nothing to be seen."""
    names = [child.name for child in files.children(path)]
    has_been = layout.OWN in names or any(map(layout.is_shard, names))
    if os.path.isfile(path) or not (has_been or all(name.startswith(".") for name in names)):
        what = "is a file, and not a cache" if os.path.isfile(path) else "is not empty, and holds no cache"
        raise BadInput(f"{shown_as or path} {what} in a known format. {KNOWN}")
    return Found(path)


def usual() -> list[Found]:
    """The caches that exist where their tools put them unless told otherwise."""
    places = [layout.usual_location(package) for package in ("harnessr", "readgpt")]
    found = [Found(place) for place in places if os.path.isdir(place)]
    for tool in TOOLS.values():
        with suppress(OSError, BadInput):
            found += [
                Found(root, tool.name) for root in map(layout.resolve, tool.usual_places()) if tool.recognise(root)
            ]
    return found


def _near(top: str) -> list[Found]:
    """One cache for each place in the first few levels."""
    caches: dict[str, Found] = {}
    for folder, subfolders, names in islice(_walk(top), _NEAR_FOLDERS):
        here = _at_or_in(folder, subfolders, names)
        for found in here:
            caches.setdefault(found.root, found)
        too_deep = folder[len(top) :].count(os.sep) >= _NEAR_LEVELS
        subfolders[:] = [name for name in subfolders if not (too_deep or any(_owns(each, name) for each in here))]
    return list(caches.values())


def _near_in_bucket(top: str) -> list[Found]:
    roots = set()
    for path, _ in media.bucket_at(top).walk():
        *above, shard, name = ["", *path.split("/")]
        if layout.key_of(shard, name) and layout.OWN not in above and len(above) <= _NEAR_LEVELS + 1:
            roots.add(top + "/".join(above))
    return [Found(root) for root in sorted(roots)]


def _walk(top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(name for name in subfolders if name not in (layout.OWN, ".git"))
        yield folder, subfolders, names


def _at_or_in(folder: str, subfolders: list[str], names: list[str]) -> list[Found]:
    """The caches that are this folder, or a file in it. A shard of harnessr's is not listed again for each tool."""
    only_entries = names and not subfolders and all(name.endswith(".rds") for name in names)
    if only_entries and layout.is_shard(os.path.basename(folder)):
        return []
    places = [folder, *(os.path.join(folder, name) for name in sorted(filter(_MAY_BE_A_CACHE, names)))]
    return [found for place in places for found in at(place)]


def _owns(cache: Found, name: str) -> object:
    return TOOLS[cache.format].owns(cache.root, name) if cache.format in TOOLS else layout.is_shard(name)


def _is_harnessr(root: str) -> bool:
    """A shard that we may not list counts, and so does a frozen list whose entries have gone: the audit says so."""
    try:
        listed = files.status(os.path.join(root, sums.PATH))
        return bool(listed and listed.st_size) or any(layout.entry_files(root, shard) for shard in layout.shards(root))
    except PermissionError:
        return os.access(root, os.R_OK | os.X_OK)
