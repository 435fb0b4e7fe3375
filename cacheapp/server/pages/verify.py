"""The Verify page: a preview of the cost, the job, and the last result."""

import secrets
from contextlib import suppress

from django.core import signing
from django.http import HttpResponse
from django.shortcuts import redirect

from cacheapp.core import jsontypes
from cacheapp.core.errors import BadInput
from cacheapp.server import own_prices
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.background import audits, jobs
from cacheapp.server.caches import verification
from cacheapp.server.caches.confirmations import selection_digest
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, PageRequest, cache_page, page
from cacheapp.verify.plan import MOST_SAMPLED, REPEATS, SAMPLE
from cacheapp.verify.result import CAVEAT, Result, describe_skips
from cacheapp.verify.statistic import FEWEST

_PREVIEW_SECONDS = 60 * 60


@page()
def report(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    is_running = jobs.state_of(cache, jobs.VERIFICATION) == "running"
    last = verification.last(cache, with_result=True)
    digest = last and audits.current_digest(cache)
    if last and not (digest or is_running):
        audits.refresh(cache)
    return cache_page(
        request,
        "verify.html",
        cache,
        is_running=is_running,
        verification=last,
        result=last and jsontypes.convert(last.result, Result),
        digest=digest,
        upstreams=verification.upstreams_for(request.actor, cache) if request.actor.is_admin else [],
        sample=SAMPLE,
        sizes=(FEWEST, MOST_SAMPLED),
        repeats=REPEATS,
        caveat=CAVEAT,
    )


@page(ADMIN, FORM)
def start(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """Show what the check would cost. A POST then asks the very requests that were counted."""
    upstream, size = request.GET.get("upstream", ""), request.GET.get("sample", str(SAMPLE)).strip()
    if not (size.isascii() and size.isdigit() and FEWEST <= int(size[:9]) <= MOST_SAMPLED):
        raise BadInput(f"The sample is a number of requests from {FEWEST} to {MOST_SAMPLED:,}.")
    signer, seed = signing.TimestampSigner(salt="verify"), secrets.token_hex(16)
    # The server chooses the sample, and the form can only hand that choice back.
    with suppress(signing.BadSignature):
        seed = signer.unsign(request.POST.get("seed", ""), max_age=_PREVIEW_SECONDS)
    plan = verification.plan(request.actor, cache, upstream, int(size), seed)
    selection = selection_digest(each.entry.key for each in plan.questions)
    has_enough = len(plan.questions) >= FEWEST
    if request.POST.get("selection") == selection and has_enough:
        jobs.in_background(cache, lambda: verification.run(request.actor, cache, upstream, plan), jobs.QUICK_SECONDS)
        return redirect("verify", cache.name)
    return cache_page(
        request,
        "confirm/verify.html",
        cache,
        preview=has_enough and plan.describe(own_prices.listed()),
        askable=len(plan.questions),
        fewest=FEWEST,
        skips=describe_skips(plan.skipped),
        seed=signer.sign(seed),
        selection=selection,
    )
