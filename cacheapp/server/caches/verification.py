"""Checks a registered cache against the model, through one of the server's upstreams, and keeps the last result."""

import random
from dataclasses import asdict
from functools import partial

from django.utils import timezone

from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Reply
from cacheapp.providers.requests import ModelRequest
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.background import jobs
from cacheapp.server.models import RegisteredCache, Upstream, Verification
from cacheapp.server.stats.budgets import TokenBudget
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.counted import CountedStore
from cacheapp.verify import plan as planning
from cacheapp.verify.asking import Asker
from cacheapp.verify.destinations import Destination
from cacheapp.verify.plan import Plan
from cacheapp.verify.result import Result, judge


def upstreams_for(actor: Actor, cache: RegisteredCache) -> list[Upstream]:
    """An admin of only some caches may use those that are set up for this one."""
    found = Upstream.objects.prefetch_related("caches")
    return [each for each in found if actor.is_owner or each.all_caches or cache in each.caches.all()]


def plan(actor: Actor, cache: RegisteredCache, upstream: str, size: int, seed: str) -> Plan:
    """The same seed gives the same sample, so that what is asked is what was previewed."""
    actor.require(ADMIN)
    cache.store.require_present()
    if not (found := next((each for each in upstreams_for(actor, cache) if each.name == upstream), None)):
        raise BadInput(f"There is no upstream named {upstream!r:.80} for this cache.")
    destination = Destination(found.url, found.key_env or None, takes_usual_keys=False)
    return planning.make(cache.store, destination, random.Random(seed), size)


def run(actor: Actor, cache: RegisteredCache, upstream: str, chosen: Plan) -> Result:
    """Ask, as a job. The calls count toward the actor's spending and budget."""
    store = CountedStore(cache.store, partial(ledger.record, actor, cache))

    def count(call: ModelRequest, reply: Reply) -> None:
        store.count_payment(call.key, reply, call.target.address)

    with jobs.tracked(cache, jobs.VERIFICATION, actor.name) as job, log.unfinished(actor, "verify", cache):
        digest = cache.store.digest()
        if any(not (now := cache.store.find(each.entry.key)) or now.ref != each.entry.ref for each in chosen.questions):
            raise BadInput("The cache has changed since the preview, so nothing was asked.", "changed")
        asker = Asker(chosen, TokenBudget(actor), count)
        asker.ask(job)
        result = judge(chosen, asker.answers, asker.stopped)
        facts = {"digest": digest, "upstream": upstream, "actor": actor.name, "finished": timezone.now()}
        kept = facts | {"verdict": result.verdict, "result": asdict(result)}
        Verification.objects.update_or_create(cache=cache, defaults=kept)
        log.record(
            actor, "verified", cache, f"{result.verdict}: {result.checked:,} through {upstream}, digest {digest}"
        )
        job.message = f"The check against the model has ended: {result.verdict}."
    return result


def last(cache: RegisteredCache, *, with_result: bool = False) -> Verification | None:
    found = Verification.objects.filter(cache=cache)
    return (found if with_result else found.defer("result")).first()
