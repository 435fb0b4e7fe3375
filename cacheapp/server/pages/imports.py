"""The form that imports a file, or another cache, into a cache."""

import os
import tempfile

from django.core.files.move import file_move_safe
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.limits import MAX_ARCHIVE_BYTES
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.caches import registry
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import POST, SMALL_ENTRIES, PageRequest, cache_page, in_background, page, tell
from cacheapp.transfer import importing
from cacheapp.transfer.selected import Selected

_SMALL_FILE = 100_000


@page(ADMIN, POST, max_bytes=MAX_ARCHIVE_BYTES)
def import_entries(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    cache.store.require_changeable("write")
    file, other = request.FILES.get("file"), request.POST.get("source")
    folder = tempfile.TemporaryDirectory(prefix="cacheapp-")
    if isinstance(file, TemporaryUploadedFile) and not other:
        # Django deletes an upload when its request ends, and the import may outlast that.
        path, name = os.path.join(folder.name, "upload"), file.name or "the file"
        file_move_safe(file.temporary_file_path(), path)
        small, what = os.path.getsize(path) <= _SMALL_FILE, Selected()
    elif other and not file:
        source = registry.get(request.actor, other)
        registry.require_trusted(source)
        source.store.require_present()
        path, name, small = source.path, source.name, indexer.is_small(source, SMALL_ENTRIES)
        what = RegisteredHandle(request.actor, source).select()
    else:
        folder.cleanup()
        raise BadInput("Choose either a file or a cache to import from.")

    def work() -> importing.Imported:
        with folder:
            return RegisteredHandle(request.actor, cache).import_from(path, name, select=lambda source: what)

    if merged := in_background(cache, work, small_input=small):
        if merged.skipped:
            return cache_page(request, "imported.html", cache, message=merged.describe(), skipped=merged.first_skips())
        tell(request, merged.describe())
    return redirect("cache", cache.name)


@page(ADMIN)
def skipped(request: PageRequest, cache: RegisteredCache, job: int) -> HttpResponse:
    """What an import that went to the background has skipped."""
    if not (found := cache.jobs.filter(pk=job).first()) or not found.skipped:
        raise NotFound("The report of that import has been dismissed. Import again to see what is skipped.")
    return cache_page(request, "imported.html", cache, message=found.message, skipped=found.skipped)
