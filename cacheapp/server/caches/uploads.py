"""Unpacks an archive into the server's storage, and registers its caches as untrusted."""

import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.utils import timezone

from cacheapp.audit import surroundings
from cacheapp.audit.rules import quoted
from cacheapp.core.errors import BadInput, Unavailable
from cacheapp.formats import lookalikes
from cacheapp.formats.registry import KNOWN
from cacheapp.server import database, home, names
from cacheapp.server.auth.access import OWNER, Actor
from cacheapp.server.caches import registering, registry
from cacheapp.server.models import LogLine, RegisteredCache
from cacheapp.stores import archive, discovery, locations
from cacheapp.stores.discovery import Found
from cacheapp.stores.medium import AT_ONCE
from cacheapp.stores.opener import open_source
from cacheapp.system import files, os_errors, writing

_MOST_CACHES = 50
_DOUBLE_CLICK = timedelta(seconds=5)
_EXTENSION = re.compile(r"(?i)(\.tar)?\.(zip|tar|gz|tgz|tbz2?|txz|bz2|xz)$")


def add_once(actor: Actor, path: str) -> list[RegisteredCache]:
    """Add an archive unless it was added before. People run `serve ARCHIVE` again and again."""
    place = locations.resolve(path)
    earlier = RegisteredCache.objects.filter(archive_root__contains=_archive_tag(place))
    return list(earlier) or add_archive(actor, place, path)


def _archive_tag(path: str) -> str:
    """Part of the name of the folder that an archive is unpacked into."""
    with os_errors.translated(f"read {path}"):
        return f"-{files.sha256(path)!s:.16}-"


def add_archive(actor: Actor, path: str, shown_as: str, name: str | None = None) -> list[RegisteredCache]:
    """Unpack and register. One link or stray path refuses the whole archive, and nothing is left behind."""
    actor.require(OWNER)
    if name is not None:
        registering.check_free(name)
    tag = _archive_tag(path)
    label = name or names.suggest(_EXTENSION.sub("", os.path.basename(shown_as)))
    with os_errors.translated(f"unpack {shown_as}"):
        lookalikes.refuse(path, shown_as)
        if not archive.is_archive(path):
            raise BadInput(f"{shown_as} is a file, and not a zip or tar archive. Pack the cache into one first.")
        storage = home.storage()
        parent = writing.make_folder(str(home.directory()) if locations.in_bucket(storage) else storage, "uploads")
        folder = tempfile.mkdtemp(prefix=label + tag, dir=parent)
    try:
        for refused in archive.unpack(path, folder, shown_as, stop_at_first=True):
            raise BadInput(f"{shown_as} was refused for {quoted(refused.path)}. {refused.message}")
        roots = discovery.under(folder)
        if not roots:
            raise BadInput(f"{shown_as} holds no cache entries. {KNOWN}", "no-entries")
        if len(roots) > _MOST_CACHES:
            raise BadInput(f"{shown_as} holds more than the limit of {_MOST_CACHES} caches.", "too-large")
        if len({found.root for found in roots}) < len(roots):
            raise BadInput(f"{shown_as} has caches of two formats in one folder. Check it with `cacheapp audit`.")
        if locations.in_bucket(storage):
            folder, roots = _moved_to_bucket(folder, roots, f"{storage}/uploads/{os.path.basename(folder)}")
        with database.write_transaction():
            if name is None and (twin := _just_added(label + tag)):
                _discard(folder)
                return twin
            return [_register(actor, root, folder, label, several=len(roots) > 1) for root in roots]
    except BaseException:
        _discard(folder)
        with suppress(OSError):
            os.rmdir(parent)
        raise


def _discard(folder: str) -> None:
    if locations.in_bucket(folder):
        parent, _, name = folder.rpartition("/")
        with suppress(Unavailable):
            locations.bucket_at(parent).delete_folder(name)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _just_added(folder_prefix: str) -> list[RegisteredCache]:
    """The caches of the same archive if it came a moment ago, as from a double click."""
    lines = LogLine.objects.filter(action="added", time__gt=timezone.now() - _DOUBLE_CLICK)
    return list(RegisteredCache.objects.filter(archive_root__contains=folder_prefix, pk__in=lines.values("cache")))


def _register(actor: Actor, found: Found, folder: str, label: str, *, several: bool) -> RegisteredCache:
    wanted = f"{label}-{registering.label_of(found)}" if several and found.root != folder else label
    cache = registering.add(actor, found, name=registering.free_name(wanted), untrusted=True)
    registry.update(cache, archive_root=folder)
    return cache


def _moved_to_bucket(folder: str, roots: list[Found], target: str) -> tuple[str, list[Found]]:
    """Move an upload to the bucket, so that every node sees it. What the audit needs a disk for is refused."""
    if any(not found.format.is_native for found in roots):
        raise BadInput("This server keeps uploads in a bucket, which holds only harnessr caches. Use `cacheapp audit`.")
    if unseen := [
        each for each in surroundings.check(folder, open_source(folder).caches) if each.code == "uninspectable"
    ]:
        raise BadInput(f"The archive was refused for {quoted(unseen[0].path or '')}. {unseen[0].message}")
    places = (Path(found.root).relative_to(folder).parts for found in roots)
    moved = [Found(locations.resolve("/".join([target, *parts]))) for parts in places]
    bucket, paths = locations.bucket_at(target), [path for path in Path(folder).rglob("*") if path.is_file()]
    try:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda path: bucket.overwrite(path.relative_to(folder).as_posix(), path), paths))
    except BaseException:
        _discard(target)
        raise
    shutil.rmtree(folder)
    return target, moved
