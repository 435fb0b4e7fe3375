"""The routes for a cache's standing limit and its pinned runs."""

from typing import Any

from ninja import Router
from pydantic import BaseModel, Field

from cacheapp.server.api.base import ApiRequest, BearerToken, refuse_unknown
from cacheapp.server.api.schemas import Options, Quantity
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.stores.retention import PruneRule

router = Router(exclude_unset=True)
LIMIT, PIN = "/caches/{name}/limit", "/caches/{name}/runs/{run}/pin"
_ADMIN = BearerToken(ADMIN, "remove")


class LimitIn(Options):
    older_than: Quantity = Field(None, examples=["90d"])
    unused_for: Quantity = Field(None, examples=["8w"])
    max_size: Quantity = Field(None, examples=["20GB"])
    dry_run: bool | None = False


class SweepPreview(BaseModel):
    removed: int
    for_good: bool = Field(description="Whether the size leaves no room for them in the trash.")
    from_trash: int = Field(description="Entries in the trash that would be deleted for good.")
    runs: int = Field(description="Records of runs that would be deleted.")
    undated: int = Field(description="Entries that stay because their age is not known.")
    disk_bytes: int
    message: str


class LimitOut(BaseModel):
    older_than: float | None = Field(description="Seconds, as is the next.")
    unused_for: float | None
    max_size: float | None = Field(description="Bytes on the disk, trash included.")
    pinned: list[dict[str, str | None]] = Field(description="Each run's `id` and `name`.")
    problem: str | None = Field(description="What stopped the last sweep.")
    preview: SweepPreview | None = Field(None, description="Given by a PUT.")


@router.get(LIMIT, response=LimitOut)
def get_limit(request: ApiRequest, name: str) -> dict[str, Any]:
    return RegisteredHandle(request.auth, request.cache).limit()


@router.put(LIMIT, response=LimitOut, auth=_ADMIN)
def set_limit(request: ApiRequest, name: str, body: LimitIn) -> dict[str, Any]:
    """Replace the limit. `dry_run` only says what a sweep would remove. A bare number is days, or bytes."""
    refuse_unknown(request.GET, ())
    handle, rule = RegisteredHandle(request.auth, request.cache), PruneRule.parse(dict(body))
    preview = handle.preview_limit(rule)
    if not body.dry_run:
        handle.set_limit(rule)
    return handle.limit() | {"preview": preview}


@router.delete(LIMIT, response=LimitOut, auth=_ADMIN)
def lift_limit(request: ApiRequest, name: str) -> dict[str, Any]:
    handle = RegisteredHandle(request.auth, request.cache)
    handle.set_limit(None)
    return handle.limit()


@router.put(PIN, response=LimitOut, auth=_ADMIN)
def pin_run(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    """Keep a run's replies from every refresh, prune, sweep and mirror."""
    handle = RegisteredHandle(request.auth, request.cache)
    handle.pin(run)
    return handle.limit()


@router.delete(PIN, response=LimitOut, auth=_ADMIN)
def unpin_run(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    handle = RegisteredHandle(request.auth, request.cache)
    handle.unpin(run)
    return handle.limit()
