"""Unpacks an archive under the data directory, and registers its caches as untrusted."""

import os
import re
import shutil
import tempfile
from contextlib import suppress

from django.db import transaction

from cacheapp import files
from cacheapp.audit import archive
from cacheapp.audit.rules import quoted
from cacheapp.core.errors import BadInput
from cacheapp.server import home
from cacheapp.server.models import Cache
from cacheapp.server.services import caches, names
from cacheapp.server.services.access import OWNER, Actor
from cacheapp.stores import discovery
from cacheapp.stores.discovery import Found

_MOST_CACHES = 50
_EXTENSION = re.compile(r"(?i)(\.tar)?\.(zip|tar|gz|tgz|bz2|xz)$")


def add_archive(actor: Actor, path: str, shown_as: str, name: str | None = None) -> list[Cache]:
    """Refuses the whole archive for one link or stray path, and then leaves nothing behind."""
    actor.require(OWNER)
    if name is not None:
        caches.check_free(name)
    label = name or names.suggest(_EXTENSION.sub("", os.path.basename(shown_as)))
    with files.explained(f"unpack {shown_as}"):
        if not archive.is_archive(path):
            raise BadInput(f"{shown_as} is a file, and not a zip or tar archive. Pack the cache into one first.")
        parent = files.make_folder(str(home.directory()), "uploads")
        folder = tempfile.mkdtemp(prefix=f"{label}-", dir=parent)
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
        with transaction.atomic():
            return [_register(actor, root, folder, label, several=len(roots) > 1) for root in roots]
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(parent)
        raise


def _register(actor: Actor, found: Found, folder: str, label: str, *, several: bool) -> Cache:
    wanted = f"{label}-{os.path.basename(found.root).lstrip('.')}" if several and found.root != folder else label
    cache = caches.add(actor, found, name=caches.free_name(wanted), untrusted=True)
    caches.update(cache, archive_root=folder)
    return cache
