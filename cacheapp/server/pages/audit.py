"""The Audit page, and the recordings that can be attached on it."""

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.audit import recording
from cacheapp.audit.report import Report
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MIB
from cacheapp.core.wording import counted
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.background import audits, jobs
from cacheapp.server.caches import findings, recordings, verification
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, POST, PageRequest, cache_page, page, tell
from cacheapp.server.pages.removal import require_pins_confirmed, tell_removed

_DEALT_WITH_A_PAGE = 100


@page(methods=FORM)
def report(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Show the last audit. A POST runs it again, however recent it is."""
    if request.method == "POST":
        jobs.resume(cache, jobs.AUDIT)
        audits.refresh(cache, always=True)
        return redirect("audit", cache.name)
    # The page asks again every second while an audit runs, and that must not start the next.
    began = request.htmx.trigger != "audit-progress" and audits.refresh(cache)
    # A small cache has just been audited, whatever the watcher is doing beside that.
    running = began or (jobs.state_of(cache, jobs.AUDIT) == "running" and not indexer.is_small(cache))
    audit = audits.last(cache)
    dealt_with = [*cache.set_aside.order_by("-pk"), *cache.accepted.order_by("-pk")]
    return cache_page(
        request,
        "audit.html",
        cache,
        audit=audit,
        running=running,
        verification=verification.last(cache),
        report=Report.from_json(audit.report) if audit and audit.report else None,
        stamps=jsontext.dump(audit.stamps if audit else {}),
        recordings=recordings.listed(cache),
        page=Paginator(dealt_with, _DEALT_WITH_A_PAGE).get_page(request.GET.get("page")),
    )


@page(ADMIN, POST)
def act(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Accept or remove what is ticked, or undo one such act. The button says which."""
    form, actor = request.POST, request.actor
    in_entries, in_files = _ticked(request, "key"), _ticked(request, "file")
    keys = {each.target for each in in_entries}
    if code := form.get("accept_kind"):
        findings.accept_kind(actor, cache, code)
        tell(request, f"Accepted every {code} finding, now and later.")
    elif form.get("withdraw", "").isdecimal():
        findings.withdraw(actor, cache, int(form["withdraw"][:18]))
        tell(request, "Withdrew the acceptance.")
    elif form.get("put_back", "").isdecimal():
        tell(request, f"Put {findings.put_back(actor, cache, int(form['put_back'][:18]))} back.")
    elif not (in_entries or in_files):
        tell(request, "Nothing was ticked, so nothing was done.")
    elif "accept" in form:
        tell(request, f"Accepted {counted(findings.accept(actor, cache, in_entries | in_files), 'finding')}.")
    else:
        if keys:
            cache.store.require_changeable("remove")
            findings.still_listed(cache, in_entries)
            require_pins_confirmed(request, cache, keys)
        if in_files:
            tell(
                request,
                f"Set {counted(findings.set_aside(actor, cache, in_files), 'file')} aside. To undo that, see below.",
            )
        if keys:
            removal = RegisteredHandle(actor, cache).remove(keys, rule="ticked in the audit", pinned="pinned" in form)
            tell_removed(request, cache, removal)
    return redirect("audit", cache.name)


def _ticked(request: PageRequest, name: str) -> set[findings.TickedFinding]:
    """A tick box's value is a finding's code, a space, and the key or the path that it is about."""
    stamps = Node(jsontext.parse(request.POST.get("stamps") or "{}")).mapping
    ticked = (each.partition(" ") for each in request.POST.getlist(name))
    return {findings.TickedFinding(code, target, stamps.get(target)) for code, _, target in ticked}


@page(ADMIN, FORM)
def delete_aside(request: PageRequest, cache: RegisteredCache, file: int) -> HttpResponse:
    if not (found := cache.set_aside.filter(pk=file).first()):
        raise NotFound("That file has been put back or deleted already.")
    if request.method != "POST":
        return cache_page(request, "confirm/aside.html", cache, file=found)
    findings.delete_aside(request.actor, cache, found)
    tell(request, f"Deleted {found.path} for good.")
    return redirect("audit", cache.name)


@page(ADMIN, POST, max_bytes=recording.MAX_BYTES + MIB)
def attach(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    file = request.FILES.get("recording")
    if file is None:
        raise BadInput("Choose a recording to attach: the JSON file that hr_trace_save() writes.")
    new = recordings.attach(request.actor, cache, file.name or "recording", file.read())
    tell(request, f"Attached the recording. {counted(new, 'new step')} counted toward the hit history.")
    return redirect("audit", cache.name)


@page(ADMIN, POST)
def detach(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    recordings.detach(request.actor, cache, request.POST.get("recording", ""))
    tell(request, "Detached the recording, and took its look-ups out of the hit history.")
    return redirect("audit", cache.name)
