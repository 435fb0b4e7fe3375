"""The overview of every cache, and the forms that add one."""

import os
from contextlib import suppress

from django.core.files.uploadedfile import TemporaryUploadedFile
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render

from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.core.limits import MAX_ARCHIVE_BYTES
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import RunHeader
from cacheapp.server.auth.access import OWNER
from cacheapp.server.caches import registering, registry, uploads
from cacheapp.server.caches.summary import summarise
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages import charts
from cacheapp.server.pages.base import FORM, POST, PageRequest, page, tell
from cacheapp.server.pages.errors import status_of
from cacheapp.server.pages.runs import main_cause
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import history

_LATEST_RUNS, _CACHES_A_PAGE = 5, 50


@page()
def overview(request: PageRequest) -> HttpResponse:
    caches = list(registry.visible(request.actor))
    shown = Paginator(caches, _CACHES_A_PAGE).get_page(request.GET.get("page"))
    rows = [(summarise(cache), charts.sparkline(history.periods(cache, hours_each=24, count=30))) for cache in shown]
    context = {
        "rows": rows,
        "page": shown,
        "offered": [(each.root, each.format.title) for each in registering.offered()] if request.actor.is_owner else [],
        "has_legacy_hits": any(cache.legacy_hits for cache in shown),
        "has_demo": any(summary.cache.demo for summary, _ in rows),
        "runs": [(*each, main_cause(*each)) for each in _latest_runs(caches if shown.number == 1 else [])],
        "busy": any(summary.indexing for summary, _ in rows),
    }
    return render(request, "overview.html", context)


@page(OWNER, FORM)
def add(request: PageRequest) -> HttpResponse:
    if request.method != "POST":
        return render(request, "add.html")
    form, kind = request.POST, "create" if "create" in request.POST else "directory"
    name, keep_prompts = form.get("name", "").strip(), bool(form.get("keep_prompts"))
    try:
        if kind == "directory" and not _pasted_path(form.get("path", "")):
            raise BadInput("The path is blank. Give the folder that holds the cache.")
        if kind == "create":
            added = [registering.create(request.actor, name, keep_prompts=keep_prompts)]
        else:
            added = registering.add_all(
                request.actor,
                _pasted_path(form.get("path", "")),
                name=name or None,
                fallback=_pasted_path(form.get("fallback", "")) or None,
                start_over=True,
                untrusted="untrusted" in form,
                keep_prompts=keep_prompts,
            )
    except CacheappError as error:
        return _refusal(request, kind, error)
    return _show_added(request, added)


@page(OWNER, POST, max_bytes=MAX_ARCHIVE_BYTES)
def upload(request: PageRequest) -> HttpResponse:
    file = request.FILES.get("archive")
    try:
        if not isinstance(file, TemporaryUploadedFile):
            raise BadInput("Choose a zip or tar archive to upload.")
        name = request.POST.get("name", "").strip() or None
        added = uploads.add_archive(request.actor, file.temporary_file_path(), file.name or "archive", name)
    except CacheappError as error:
        return _refusal(request, "upload", error)
    return _show_added(request, added)


def _latest_runs(caches: list[RegisteredCache]) -> list[tuple[RegisteredCache, RunHeader]]:
    """The latest runs of the trusted caches on this machine's disks, newest first."""
    found = []
    for cache in (each for each in caches if each.trusted and os.path.isdir(os.path.join(each.path, layout.RUNS))):
        with suppress(CacheappError):
            if cache.store.medium and not cache.store.why_missing():
                found += [(cache, header) for header in FileRunLog(cache.store.medium).headers(_LATEST_RUNS)]
    latest = sorted(found, key=lambda pair: pair[1].started, reverse=True)[:_LATEST_RUNS]
    return [(cache, IndexedRunLog(cache).with_own_prices(header)) for cache, header in latest]


def _show_added(request: PageRequest, added: list[RegisteredCache]) -> HttpResponse:
    for cache in added:
        indexer.sync_if_small(cache)
    if len(added) == 1:
        return redirect("cache" if added[0].trusted else "audit", added[0].name)
    advice = "" if added[0].trusted else " Read each one's audit before you trust it."
    tell(request, f"It held {counted(len(added), 'cache')}.{advice}")
    return redirect("overview")


def _pasted_path(text: str) -> str:
    """Windows Explorer's "Copy as path" puts quotes around it."""
    return text.strip().strip('"')


def _refusal(request: PageRequest, form: str, error: CacheappError) -> HttpResponse:
    context = {"errors": {form: error}, "sent": {form: request.POST}}
    return render(request, "add.html", context, status=status_of(error))
