"""The routes for whole caches."""

import re
from dataclasses import asdict
from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from ninja import Query, Router, Status

from cacheapp.audit.findings import check_codes
from cacheapp.core import jsontext, jsontypes
from cacheapp.core.counts import COUNTERS, Counts
from cacheapp.core.errors import BadInput
from cacheapp.providers.spending import Spend
from cacheapp.runs.pins import keys_to_keep
from cacheapp.server import database
from cacheapp.server.api import openapi, schemas
from cacheapp.server.api.base import ApiRequest, BearerToken, parse_body, refuse_unknown
from cacheapp.server.auth.access import ADMIN, OWNER, WRITE
from cacheapp.server.background import audits
from cacheapp.server.caches import registering, registry
from cacheapp.server.caches.handle import CacheFacts
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.caches.summary import summarise
from cacheapp.server.stats import usage
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores.removal import Removal
from cacheapp.stores.retention import PruneRule
from cacheapp.stores.usage import REPORTER_PATTERN

router = Router(exclude_unset=True)
_CACHE = openapi.schema(CacheFacts)
_NO_CHANGE, _LAST_BATCH = schemas.CachePatch(), schemas.RestoreIn()


@router.get("/caches", openapi_extra=openapi.route(gives=openapi.schema(items=openapi.listed(_CACHE))))
def list_caches(request: ApiRequest) -> dict[str, Any]:
    ledger.flush()
    return {"items": [asdict(summarise(cache).facts) for cache in registry.visible(request.auth)]}


@router.post(
    "/caches", response={201: dict}, openapi_extra=openapi.route(gives=_CACHE, statuses=(201,)), auth=BearerToken(OWNER)
)
def create_cache(request: ApiRequest, response: HttpResponse, body: schemas.CacheIn) -> Status[dict[str, Any]]:
    """A new, empty cache in the server's storage."""
    cache = registering.create(request.auth, body.name, keep_prompts=bool(body.keep_prompts))
    response["Location"] = f"{request.path}/{cache.name}"
    return Status(201, asdict(summarise(cache).facts))


@router.get("/caches/{name}", openapi_extra=openapi.route(gives=_CACHE))
def get_cache(request: ApiRequest, name: str) -> dict[str, Any]:
    ledger.flush()
    return asdict(summarise(registry.get(request.auth, name)).facts)


@router.patch(
    "/caches/{name}",
    auth=BearerToken(ADMIN),
    openapi_extra=openapi.route(gives=openapi.schema(CacheFacts, digest={"type": "string"})),
)
def change_cache(request: ApiRequest, name: str, body: schemas.CachePatch = _NO_CHANGE) -> dict[str, Any]:
    """Freeze or unfreeze, trust or distrust. After a freeze or a trust, the answer has the `digest`."""
    handle, digest = RegisteredHandle(request.auth, request.cache), None
    if body.frozen is not None or body.keep_prompts is not None:
        request.cache.store.require("write")
    if body.trusted:
        digest = handle.trust()
    elif body.trusted is False:
        handle.distrust()
    if body.frozen:
        digest = handle.freeze()
    elif body.frozen is False:
        handle.unfreeze()
    if body.keep_prompts is not None:
        registry.set_keep_prompts(request.auth, request.cache, body.keep_prompts)
    return get_cache(request, name) | ({"digest": digest} if digest else {})


@router.post("/caches/{name}/restore", response=schemas.RestoredOut, auth=BearerToken(ADMIN, "remove"))
def restore_entries(request: ApiRequest, name: str, body: schemas.RestoreIn = _LAST_BATCH) -> schemas.RestoredOut:
    """Bring back the last removal, or the batch that is named. Nothing is overwritten, unless `replace`."""
    refuse_unknown(request.GET, ())
    restored = RegisteredHandle(request.auth, request.cache).restore(body.batch, replace=bool(body.replace))
    lifted = {"lifted": restored.lifted} if restored.lifted else {}
    return schemas.RestoredOut(restored=restored.count, skipped=restored.skipped, **lifted)


@router.post("/caches/{name}/prune", response=schemas.Pruned, auth=BearerToken(ADMIN, "remove"))
def prune_entries(request: ApiRequest, name: str, body: schemas.PruneIn) -> dict[str, Any]:
    """Remove entries by age, last use or total size. A bare number is days, or bytes."""
    refuse_unknown(request.GET, ())
    handle = RegisteredHandle(request.auth, request.cache)
    records = [handle.runs.find_record(run, complete=True) for run in body.keep_runs or ()]
    rule = PruneRule.parse(dict(body), keys_to_keep(records) if records else None)
    plan = handle.plan_prune(rule)
    removal = (
        Removal()
        if body.dry_run
        else handle.remove(plan.keys, purge=bool(body.purge), reason="pruned", rule=rule.describe())
    )
    removed = {
        "removed": removal.count,
        "batch": removal.batch,
        "notes": [*removal.notes, *filter(None, [plan.undated_note, rule.caveat])],
        "undated": plan.undated,
    }
    return {**removed, "matched": len(plan.keys), "bytes": plan.bytes, "dry_run": bool(body.dry_run)}


@router.put(
    "/caches/{name}/usage/{run}",
    auth=BearerToken(WRITE, "write"),
    openapi_extra=openapi.route(takes=openapi.schema(Counts), gives=_CACHE),
)
def report_usage(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    """One run's running totals. Only increases are added, so sending them twice counts them once."""
    registry.require_trusted(request.cache)
    if not re.fullmatch(REPORTER_PATTERN, run):
        raise BadInput("A run's name is up to 128 letters, digits and the marks . _ : + @ -")
    usage.receive(request.cache, request.auth.name, run, _usage_report(parse_body(request.body)))
    return get_cache(request, name)


@router.get(
    "/caches/{name}/spend",
    openapi_extra=openapi.route(gives=openapi.schema(items=openapi.listed(openapi.schema(Spend)))),
)
def get_spend(request: ApiRequest, name: str) -> dict[str, Any]:
    """What the cache's replies cost, by day, token and model."""
    return {"items": list(map(asdict, RegisteredHandle(request.auth, request.cache).spending()))}


@router.get("/caches/{name}/audit", response=schemas.AuditOut)
def audit_cache(request: ApiRequest, name: str, ignore: Query[list[str] | None] = None) -> HttpResponseBase:
    """Read every file, as `cacheapp audit` does. Findings with a code in `ignore` are listed as accepted."""
    codes = check_codes(ignore or ())
    report = audits.run(request.cache).accepting(lambda finding: finding.code in codes)
    database.release_connection()
    return StreamingHttpResponse(jsontext.pieces(report.to_json(iter)), content_type="application/json")


def _usage_report(body: object) -> Counts:
    if not isinstance(body := _unboxed(body), dict) or body.keys().isdisjoint(COUNTERS):
        raise BadInput(f"A usage report is a JSON object with at least one of {', '.join(COUNTERS)}.")
    counts = jsontypes.load(Counts, {name: _unboxed(value) for name, value in body.items()})
    if counts.legacy_hits > counts.hits:
        raise BadInput("`legacy_hits` is more than `hits`, which includes them.")
    return counts


def _unboxed(value: object) -> object:
    """jsonlite writes a data frame as a list of rows, and a number as a list of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
