"""The routes for runs: their records, and why their calls missed."""

from typing import Annotated, Any

from django.http import HttpResponse
from ninja import Field, Router
from pydantic import BaseModel

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BATCH
from cacheapp.runs.explanation import Explanation, report
from cacheapp.runs.log.on_server import batches_of
from cacheapp.runs.record import CallText, RunCall, RunHeader, RunRecord, RunState, Totals
from cacheapp.runs.replies import with_hashes
from cacheapp.server.api import openapi
from cacheapp.server.api.base import ApiRequest, BearerToken, parse_body
from cacheapp.server.auth.access import ADMIN, WRITE
from cacheapp.server.caches import runs
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.run_index import IndexedRunLog

router = Router(exclude_unset=True)

RUN = "/caches/{name}/runs/{run}"
Limit = Annotated[int, Field(ge=1, le=MAX_BATCH)]
_HEADER, _CALL = openapi.schema(RunHeader, Totals), openapi.schema(RunCall, CallText)
_RUN, _CALLS = openapi.schema(RunHeader, Totals, RunState), openapi.schema(items=openapi.listed(_CALL))
_EXPLANATIONS = openapi.schema(explanations=openapi.listed(openapi.schema(Explanation)))


class RunDeleted(BaseModel):
    versions: int = Field(description="The earlier versions that went with it, since no other run names them.")


@router.get("/caches/{name}/runs", openapi_extra=openapi.route(gives=openapi.page_of(_RUN)))
def list_runs(request: ApiRequest, name: str, limit: Limit = MAX_BATCH, cursor: str = "") -> dict[str, Any]:
    """The cache's runs, newest first. In an untrusted cache they are only a claim."""
    found, start = IndexedRunLog(request.cache).headers(), _offset(cursor)
    items = [header.to_json() for header in found[start : start + limit]]
    return {"items": items, "next": str(start + limit) if start + limit < len(found) else None}


@router.get(RUN, openapi_extra=openapi.route(gives=_RUN))
def get_run(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    """A run by its id, or the latest of a name."""
    return IndexedRunLog(request.cache).find(run).to_json()


@router.delete(RUN, response=RunDeleted, auth=BearerToken(ADMIN, "write"))
def delete_run(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    """Delete a run's record, and the earlier versions that only it named. Its entries stay."""
    return {
        "versions": RegisteredHandle(request.auth, request.cache).delete_run(IndexedRunLog(request.cache).find(run))
    }


@router.put(RUN, response={204: None}, auth=BearerToken(WRITE, "write"), openapi_extra=openapi.route(takes=_HEADER))
def save_run(request: ApiRequest, name: str, run: str) -> HttpResponse:
    """Begin a run's record under an id, show that it is alive, or end it for good. This counts no hit and no miss."""
    runs.save_header(request.auth, request.cache, RunHeader.from_json(run, parse_body(request.body)))
    return HttpResponse(status=204)


@router.get(RUN + "/calls", openapi_extra=openapi.route(gives=openapi.page_of(_CALL)))
def list_calls(
    request: ApiRequest, name: str, run: str, limit: Limit = MAX_BATCH, cursor: str = "", requests: bool = False
) -> dict[str, Any]:
    """A run's calls, in order. With `requests`, those that no entry holds have their request."""
    log, start = IndexedRunLog(request.cache), _offset(cursor)
    header = log.find(run)
    calls = log.page(header, "", start, limit + 1, text=requests)
    if header.source == "recording":
        record = RunRecord(header, calls)
        calls = list(record.with_calls(with_hashes(request.cache.store, record)).calls)
    items = next(batches_of(calls[:limit], requests=requests), [])
    return {"items": items, "next": str(start + len(items)) if len(items) < len(calls) else None}


@router.post(
    RUN + "/calls", response={204: None}, auth=BearerToken(WRITE, "write"), openapi_extra=openapi.route(takes=_CALLS)
)
def add_calls(request: ApiRequest, name: str, run: str) -> HttpResponse:
    """Add calls to a run's record. One that is sent twice is read once."""
    runs.append(request.auth, request.cache, run, _calls_in(Node(parse_body(request.body))))
    return HttpResponse(status=204)


@router.get(RUN + "/why", openapi_extra=openapi.route(gives={"allOf": [_RUN, _EXPLANATIONS]}))
def explain_run(request: ApiRequest, name: str, run: str) -> dict[str, Any]:
    """The run, with an explanation for each miss, in order."""
    record = IndexedRunLog(request.cache).find_record(run, requests=True)
    return report(record, runs.explain_for_good(request.cache, record))


@router.post(
    "/caches/{name}/why",
    openapi_extra=openapi.route(takes={"allOf": [_CALLS, openapi.schema(run=_RUN)]}, gives=_EXPLANATIONS),
)
def explain_calls(request: ApiRequest, name: str) -> dict[str, Any]:
    """Explain misses that no record holds, as those of an offline run. Nothing is stored."""
    body = Node(parse_body(request.body))
    record = RunRecord.of(RunHeader.from_json(body["run"]["id"].text, body["run"].value), _calls_in(body))
    return {"explanations": [each.to_json() for each in runs.explain(request.cache, record)]}


def _calls_in(body: Node) -> list[RunCall]:
    if not isinstance(items := body["items"].value, list) or len(items) > MAX_BATCH:
        raise BadInput(f"`items` must be a list of calls, up to the limit of {MAX_BATCH:,}.")
    return list(map(RunCall.from_json, items))


def _offset(cursor: str) -> int:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise BadInput(f"{cursor!r:.60} is not a cursor. Use the `next` of an earlier page.")
    return int(cursor or 0)
