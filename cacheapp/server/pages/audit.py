"""The Audit page, and the recordings that can be attached on it."""

from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.audit import recording
from cacheapp.audit.report import Report
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MIB
from cacheapp.core.wording import counted
from cacheapp.server.models import Cache
from cacheapp.server.pages.base import POST, PageRequest, cache_page, page, tell
from cacheapp.server.services import audits, recordings
from cacheapp.server.services.access import ADMIN


@page()
def report(request: PageRequest, cache: Cache) -> HttpResponse:
    audit = audits.up_to_date(cache, start=request.htmx.trigger != "audit-progress")
    return cache_page(
        request,
        "audit.html",
        cache,
        audit=audit,
        running=audits.is_running(audit),
        report=Report.from_json(audit.report) if audit and audit.report else None,
        recordings=recordings.listed(cache),
    )


@page(ADMIN, POST, max_bytes=recording.MAX_BYTES + MIB)
def attach(request: PageRequest, cache: Cache) -> HttpResponse:
    file = request.FILES.get("recording")
    if file is None:
        raise BadInput("Choose a recording to attach: the JSON file that gr_trace_save() writes.")
    new = recordings.attach(request.actor, cache, file.name or "recording", file.read())
    tell(request, f"Attached the recording. {counted(new, 'new step')} counted toward the hit history.")
    return redirect("audit", cache.name)


@page(ADMIN, POST)
def detach(request: PageRequest, cache: Cache) -> HttpResponse:
    recordings.detach(request.actor, cache, request.POST.get("recording", ""))
    tell(request, "Detached the recording. Its look-ups stay in the hit history.")
    return redirect("audit", cache.name)
