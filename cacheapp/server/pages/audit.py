"""The Audit page, and the recordings that can be attached on it."""

from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.audit import recording
from cacheapp.audit.report import Report
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MIB
from cacheapp.core.wording import counted
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.background import audits, jobs
from cacheapp.server.caches import recordings
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import POST, PageRequest, cache_page, page, tell


@page()
def report(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    # The page asks again every second while an audit runs, and that must not start the next.
    began = request.htmx.trigger != "audit-progress" and audits.refresh(cache)
    running, audit = began or jobs.state_of(cache, jobs.AUDIT) == "running", audits.last(cache)
    return cache_page(
        request,
        "audit.html",
        cache,
        audit=audit,
        running=running,
        report=Report.from_json(audit.report) if audit and audit.report else None,
        recordings=recordings.listed(cache),
    )


@page(ADMIN, POST, max_bytes=recording.MAX_BYTES + MIB)
def attach(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    file = request.FILES.get("recording")
    if file is None:
        raise BadInput("Choose a recording to attach: the JSON file that gr_trace_save() writes.")
    new = recordings.attach(request.actor, cache, file.name or "recording", file.read())
    tell(request, f"Attached the recording. {counted(new, 'new step')} counted toward the hit history.")
    return redirect("audit", cache.name)


@page(ADMIN, POST)
def detach(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    recordings.detach(request.actor, cache, request.POST.get("recording", ""))
    tell(request, "Detached the recording, and took its look-ups out of the hit history.")
    return redirect("audit", cache.name)
