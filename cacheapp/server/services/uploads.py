"""Unpacks an archive into the server's storage, and registers its caches as untrusted."""

import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cacheapp import files
from cacheapp.audit import archive, surroundings
from cacheapp.audit.rules import quoted
from cacheapp.core.errors import BadInput
from cacheapp.formats import harnessr
from cacheapp.server import home
from cacheapp.server.models import Cache
from cacheapp.server.services import caches, database, names
from cacheapp.server.services.access import OWNER, Actor
from cacheapp.stores import discovery, layout, media
from cacheapp.stores.discovery import Found
from cacheapp.stores.media.base import AT_ONCE

_MOST_CACHES = 50
_EXTENSION = re.compile(r"(?i)(\.tar)?\.(zip|tar|gz|tgz|tbz2?|txz|bz2|xz)$")


def is_packed(path: str) -> bool:
    """Whether a path that a user gave is an archive, and not a cache that is one file."""
    place = layout.resolve(path)
    with files.explained(f"read {path}"):
        return os.path.isfile(place) and archive.is_archive(place) and not discovery.at(place)


def add_once(actor: Actor, path: str) -> list[Cache]:
    """For `serve ARCHIVE`, which people run again and again."""
    place = layout.resolve(path)
    earlier = Cache.objects.filter(archive_root__contains=_mark(place))
    return list(earlier) or add_archive(actor, place, path)


def _mark(path: str) -> str:
    """Part of the name of the folder that an archive is unpacked into."""
    with files.explained(f"read {path}"):
        return f"-{files.sha256(path)!s:.16}-"


def add_archive(actor: Actor, path: str, shown_as: str, name: str | None = None) -> list[Cache]:
    """Refuses the whole archive for one link or stray path, and then leaves nothing behind."""
    actor.require(OWNER)
    if name is not None:
        caches.check_free(name)
    label = name or names.suggest(_EXTENSION.sub("", os.path.basename(shown_as)))
    with files.explained(f"unpack {shown_as}"):
        if not archive.is_archive(path):
            raise BadInput(f"{shown_as} is a file, and not a zip or tar archive. Pack the cache into one first.")
        storage = home.storage()
        parent = files.make_folder(str(home.directory()) if layout.in_bucket(storage) else storage, "uploads")
        folder = tempfile.mkdtemp(prefix=label + _mark(path), dir=parent)
    try:
        if refused := archive.unpack(path, folder, shown_as, stop_at_first=True):
            raise BadInput(f"{shown_as} was refused for {quoted(refused[0].path or '')}. {refused[0].message}")
        roots = discovery.under(folder)
        if not roots:
            raise BadInput(f"{shown_as} holds no cache entries. {discovery.KNOWN}", "no-entries")
        if len(roots) > _MOST_CACHES:
            raise BadInput(f"{shown_as} holds more than the limit of {_MOST_CACHES} caches.", "too-large")
        if len({found.root for found in roots}) < len(roots):
            raise BadInput(f"{shown_as} has caches of two formats in one folder. Check it with `cacheapp audit`.")
        if layout.in_bucket(storage):
            folder, roots = _moved_to_bucket(folder, roots, f"{storage}/uploads/{os.path.basename(folder)}")
        with database.writing():
            return [_register(actor, root, folder, label, several=len(roots) > 1) for root in roots]
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(parent)
        raise


def _register(actor: Actor, found: Found, folder: str, label: str, *, several: bool) -> Cache:
    wanted = f"{label}-{caches.label_of(found)}" if several and found.root != folder else label
    cache = caches.add(actor, found, name=caches.free_name(wanted), untrusted=True)
    caches.update(cache, archive_root=folder)
    return cache


def _moved_to_bucket(folder: str, roots: list[Found], target: str) -> tuple[str, list[Found]]:
    """So that every node sees it. What the audit can read only on a disk is refused."""
    if any(found.format != harnessr.NAME for found in roots):
        raise BadInput("This server keeps uploads in a bucket, which holds only harnessr caches. Use `cacheapp audit`.")
    if unseen := [each for each in surroundings.check(folder, roots) if each.code == "uninspectable"]:
        raise BadInput(f"The archive was refused for {quoted(unseen[0].path or '')}. {unseen[0].message}")
    places = (Path(found.root).relative_to(folder).parts for found in roots)
    moved = [Found(layout.resolve("/".join([target, *parts]))) for parts in places]
    bucket, paths = media.bucket_at(target), [path for path in Path(folder).rglob("*") if path.is_file()]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda path: bucket.overwrite(path.relative_to(folder).as_posix(), path), paths))
    shutil.rmtree(folder)
    return target, moved
