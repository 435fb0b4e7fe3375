"""The routes for whole caches."""

from django.http import HttpResponse
from ninja import Router

from cacheapp.core.errors import BadInput
from cacheapp.server.api import schemas
from cacheapp.server.api.description import body
from cacheapp.server.api.exchange import ApiRequest, answer, flag, read_fields, read_json, refuse_unknown
from cacheapp.server.services import audits, caches, changes, prune, usage
from cacheapp.server.services.access import ADMIN, OWNER, WRITE, Actor
from cacheapp.server.services.ledger import ledger
from cacheapp.server.services.summary import summarise

router = Router()


@router.get("/caches", response=schemas.CacheList)
def list_caches(request: ApiRequest) -> HttpResponse:
    ledger.flush()
    return answer({"items": [summarise(cache).to_json() for cache in caches.visible(request.auth)]})


@router.post("/caches", response={201: schemas.CacheOut}, openapi_extra=body(schemas.CacheIn))
def create_cache(request: ApiRequest) -> HttpResponse:
    """A new, empty cache in the server's storage."""
    request.auth.require(OWNER)
    fields = read_fields(request, schemas.CacheIn.model_fields)
    cache = caches.create(request.auth, fields.get("name", ""), keep_prompts=bool(flag(fields, "keep_prompts")))
    response = answer(summarise(cache).to_json(), 201)
    response["Location"] = f"{request.path}/{cache.name}"
    return response


@router.get("/caches/{name}", response=schemas.CacheOut)
def get_cache(request: ApiRequest, name: str) -> HttpResponse:
    return answer(_described(request.auth, name))


@router.patch("/caches/{name}", response=schemas.CacheOut, openapi_extra=body(schemas.CachePatch))
def change_cache(request: ApiRequest, name: str) -> HttpResponse:
    """Freeze or unfreeze, trust or distrust."""
    actor = request.auth
    cache = caches.get(actor, name, ADMIN)
    fields = read_fields(request, schemas.CachePatch.model_fields)
    frozen, trusted, keep_prompts = (flag(fields, field) for field in ("frozen", "trusted", "keep_prompts"))
    if frozen is not None or keep_prompts is not None:
        cache.require_writable()
    digest = None
    if trusted:
        digest = changes.trust(actor, cache)
    elif trusted is False:
        changes.distrust(actor, cache)
    if frozen:
        digest = changes.freeze(actor, cache)
    elif frozen is False:
        changes.unfreeze(actor, cache)
    if keep_prompts is not None:
        caches.set_keep_prompts(actor, cache, keep_prompts)
    return answer(_described(actor, name) | ({"digest": digest} if digest else {}))


@router.post("/caches/{name}/restore", response=schemas.Restored, openapi_extra=body(schemas.RestoreIn, required=False))
def restore_entries(request: ApiRequest, name: str) -> HttpResponse:
    """Bring back the last removal, or the batch that is named. Nothing is overwritten."""
    cache = caches.get(request.auth, name, ADMIN)
    refuse_unknown(request.GET, ())
    batch = read_fields(request, schemas.RestoreIn.model_fields).get("batch")
    if not isinstance(batch, str | None):
        raise BadInput("`batch` must be a string.")
    restored = changes.restore(request.auth, cache, batch)
    return answer({"restored": restored.count, "skipped": restored.skipped})


@router.post("/caches/{name}/prune", response=schemas.Pruned, openapi_extra=body(schemas.PruneIn))
def prune_entries(request: ApiRequest, name: str) -> HttpResponse:
    """Remove entries by age, last use or total size. A bare number is days, or bytes."""
    cache = caches.get(request.auth, name, ADMIN)
    cache.require_writable()
    refuse_unknown(request.GET, ())
    fields = read_fields(request, schemas.PruneIn.model_fields)
    dry_run, purge = bool(flag(fields, "dry_run")), bool(flag(fields, "purge"))
    rule = prune.Rule.parse(fields)
    pruned = prune.prune(request.auth, cache, rule, dry_run=dry_run, purge=purge)
    removal = pruned.removal or changes.Removal(0, [], None, [])
    if rule.caveat:
        removal.notes.append(rule.caveat)
    return answer({**removal.to_json(), "matched": len(pruned.keys), "bytes": pruned.bytes, "dry_run": dry_run})


@router.put("/caches/{name}/usage/{run}", response=schemas.CacheOut, openapi_extra=body(schemas.UsageReport))
def report_usage(request: ApiRequest, name: str, run: str) -> HttpResponse:
    """One run's running totals. Only increases are added, so sending them twice counts them once."""
    usage.receive(request.auth, caches.get(request.auth, name, WRITE), run, read_json(request))
    return answer(_described(request.auth, name))


@router.get("/caches/{name}/audit", response=schemas.Report)
def audit_cache(request: ApiRequest, name: str) -> HttpResponse:
    """Reads every file, as `cacheapp audit` does."""
    return answer(audits.run(caches.get(request.auth, name)).to_json())


def _described(actor: Actor, name: str) -> dict[str, object]:
    ledger.flush()
    return summarise(caches.get(actor, name)).to_json()
