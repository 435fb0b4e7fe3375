"""Tells the format of what a user points at, and finds the caches in a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cacheapp.core.errors import BadInput
from cacheapp.formats import diskcache, harnessr, layout, lookalikes
from cacheapp.formats.interface import Format
from cacheapp.formats.registry import FORMATS, KNOWN
from cacheapp.stores import locations
from cacheapp.system import files

_MAY_BE_A_CACHE = re.compile(r"(?i).*\.(db|sqlite3?)|cache.*\.json", re.DOTALL).fullmatch
_NEAR_LEVELS, _NEAR_FOLDERS = 3, 5_000


class Found(NamedTuple):
    root: str
    format: Format = harnessr.FORMAT


def at(path: str) -> list[Found]:
    """The caches that are exactly this folder or file. One folder can be in several formats at once."""
    if locations.in_bucket(path):
        bucket = locations.bucket_at(path)
        return [Found(path)] if next(bucket.reader().all_keys(), None) or bucket.info(layout.CHECKSUMS) else []
    return [Found(path, format) for format in FORMATS.values() if _recognises(format, path)]


def whole_of(path: str) -> str:
    """The cache that a file or folder is a part of, such as DSPy's for `003/cache.db`. Or else the path itself."""
    if os.path.basename(path) == diskcache.DATABASE and os.path.isfile(path) and not at(path):
        path = os.path.dirname(path)
    parent, name = os.path.split(path)
    with suppress(OSError):
        if any(
            each.parts_look_like and each.owns(parent, name) and each.recognise(parent) for each in FORMATS.values()
        ):
            return parent
    return path


def under(top: str) -> list[Found]:
    """Every cache that is this file, or is in or under this folder."""
    if locations.in_bucket(top) or os.path.isfile(top):
        return at(top)
    caches: list[Found] = []
    covered = {top: frozenset[str]()}
    for folder, subfolders, names in _walk(top):
        parts = covered.pop(folder)
        here = [found for found in _at_or_in(folder, subfolders, names) if found.format.name not in parts]
        caches += here
        # A cache's own folders are searched too: a sender can put a second cache anywhere.
        for name in subfolders:
            owners = (each.format for each in here if each.format.owns(each.root, name))
            covered[os.path.join(folder, name)] = parts.union(*(tool.parts_look_like for tool in owners))
    return caches


def locate(path: str) -> list[Found]:
    """The cache at a path, or else those just below it, or else a new one in an empty folder."""
    if locations.in_bucket(path):
        return at(path) or _near_in_bucket(path) or [Found(path)]
    path = whole_of(path)
    if not os.path.isfile(path):
        locations.check_existing(path)
    return at(path)[:1] or _near(path) or [as_new(path)]


def as_new(path: str, shown_as: str | None = None) -> Found:
    """Take a place with no entries for a harnessr cache, if it has been one or holds only hidden files."""
    names = [child.name for child in files.children(path)]
    # The folder for our own files also stands beside another tool's file that entries were removed from.
    is_ours = layout.OWN in names and not files.is_folder(os.path.join(path, layout.TOOL_TRASH))
    has_been = is_ours or any(map(layout.is_shard, names))
    if os.path.isfile(path) or not (has_been or all(name.startswith(".") for name in names)):
        lookalikes.refuse(path, shown_as or path)
        what = "is a file, and not a cache" if os.path.isfile(path) else "is not empty, and holds no cache"
        raise BadInput(f"{shown_as or path} {what} in a known format. {KNOWN}")
    return Found(path)


def usual() -> list[Found]:
    """The caches that exist where their tools put them unless told otherwise."""
    found = []
    for format in FORMATS.values():
        with suppress(OSError, BadInput):
            roots = map(locations.resolve, format.usual_places())
            found += [
                Found(root, format)
                for root in roots
                if format.recognise(root) or (format.is_native and os.path.isdir(root))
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
        subfolders[:] = [
            name for name in subfolders if not (too_deep or any(each.format.owns(each.root, name) for each in here))
        ]
    return list(caches.values())


def _near_in_bucket(top: str) -> list[Found]:
    roots = set()
    for path, _ in locations.bucket_at(top).walk():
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


def _recognises(format: Format, path: str) -> bool:
    with suppress(OSError):
        return format.recognise(path)
    return False
