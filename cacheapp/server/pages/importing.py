"""The form that imports a file, or another cache, into a cache."""

import os
import tempfile
from collections.abc import Iterator

from django.core.files.move import file_move_safe
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.audit import merge
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_ARCHIVE_BYTES
from cacheapp.server.models import Cache
from cacheapp.server.pages.base import POST, PageRequest, page, tell
from cacheapp.server.services import caches, changes, jobs, lookups, presence
from cacheapp.server.services.access import ADMIN
from cacheapp.server.services.index import syncing

_SMALL_FILE = 100_000


@page(ADMIN, POST, max_bytes=MAX_ARCHIVE_BYTES)
def import_entries(request: PageRequest, cache: Cache) -> HttpResponse:
    cache.store.refuse_if_frozen()
    file, other = request.FILES.get("file"), request.POST.get("source")
    folder = tempfile.TemporaryDirectory(prefix="cacheapp-")
    if isinstance(file, TemporaryUploadedFile) and not other:
        # Django deletes an upload when its request ends, and the import may outlast that.
        path, name = os.path.join(folder.name, "upload"), file.name or "the file"
        file_move_safe(file.temporary_file_path(), path)
        small = os.path.getsize(path) <= _SMALL_FILE
    elif other and not file:
        source = caches.get(request.actor, other)
        lookups.require_trusted(source)
        presence.require(source)
        path, name, small = source.path, source.name, syncing.is_small(source, jobs.SMALL_ENTRIES)
    else:
        folder.cleanup()
        raise BadInput("Choose either a file or a cache to import from.")

    def work() -> merge.Merged:
        with folder:
            return changes.import_entries(request.actor, cache, _candidates(path, name), name)

    if merged := jobs.in_background(cache, work, small_input=small):
        tell(request, merged.describe())
    return redirect("cache", cache.name)


def _candidates(path: str, name: str) -> Iterator[merge.Candidate | merge.Skip]:
    """Opened when the job first asks, so that unpacking is part of the job, and so is its failure."""
    with merge.from_path(path, name) as candidates:
        yield from candidates
