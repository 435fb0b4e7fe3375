"""The routes for entries: look up, store, list and remove."""

from typing import Annotated, Any, Literal

from django.http import HttpResponse, HttpResponseNotModified
from django.utils.http import parse_etags
from msgspec import Struct
from msgspec.structs import asdict
from ninja import Field, Query, Router

from cacheapp.core import wire
from cacheapp.core.errors import BadInput, CacheMiss
from cacheapp.core.jsontypes import about, iso_time
from cacheapp.core.limits import MAX_BATCH, MIB
from cacheapp.core.reply import Entry, Reply
from cacheapp.core.wording import printable
from cacheapp.server.api import fast_path, openapi, schemas
from cacheapp.server.api.base import NO_ENTRY, ApiRequest, BearerToken, refuse_unknown
from cacheapp.server.auth.access import ADMIN, READ, WRITE
from cacheapp.server.caches import registry
from cacheapp.server.caches.details import EntryDetails, read_details
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index import filters
from cacheapp.server.index.browse import Order, Selection
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import IndexedEntry
from cacheapp.server.stats.ledger import ledger

router = Router(exclude_unset=True)

ENTRY = "/caches/{name}/entries/{key}"
Expect = Literal["json"] | None
_STORED = openapi.schema(wire.StoredEntry)
_MOST_BATCH_TEXT, _MOST_PAGE_TEXT = 64 * MIB, 32 * MIB


class EntryUse(Struct):
    """What a listing adds to an entry."""

    bytes: int
    hits: int
    last_used: str | None
    findings: list[str]
    unusable: Annotated[dict[str, str] | None, about("Why a look-up takes the file for a miss: `code` and `message`.")]


@router.get(ENTRY, response={200: None, 304: None}, openapi_extra=openapi.route(gives=_STORED))
def look_up_entry(
    request: ApiRequest,
    name: str,
    key: str,
    legacy_key: str | None = None,
    expect: Expect = None,
    as_seen: bool = False,
) -> HttpResponse:
    """Look up an entry, which counts as a hit or a miss.

    With `expect=json`, a reply that does not parse is a miss. With `as_seen`, what a run kept as seen is a hit.
    """
    options = {"expect_json": bool(expect), "as_seen": as_seen, "count": request.method == "GET"}
    found = fast_path.look_up(request.auth, request.cache, key, legacy_key or None, **options)
    if found is None:
        raise CacheMiss(NO_ENTRY)
    response = _entry_answer(found)
    held = [tag.removeprefix("W/") for tag in parse_etags(request.META.get("HTTP_IF_NONE_MATCH", ""))]
    if response["ETag"] in held or "*" in held:
        return HttpResponseNotModified(headers={"ETag": response["ETag"]})
    return response


@router.api_operation(["HEAD"], ENTRY, response={200: None, 304: None})
def check_entry(
    request: ApiRequest,
    name: str,
    key: str,
    legacy_key: str | None = None,
    expect: Expect = None,
    as_seen: bool = False,
) -> HttpResponse:
    """Whether a look-up would hit. This is not counted."""
    return look_up_entry(request, name, key, legacy_key, expect, as_seen)


@router.put(
    ENTRY,
    auth=BearerToken(WRITE, "write"),
    openapi_extra=openapi.route(takes=openapi.schema(wire.NewEntry), gives=_STORED, statuses=(200, 201)),
)
def store_entry(
    request: ApiRequest,
    name: str,
    key: str,
    replace: bool = False,
    expect: Expect = None,
    as_seen: bool = False,
) -> HttpResponse:
    """The first writer wins: 201 and this entry, or 200 and the earlier one. `replace` overwrites."""
    status, held = fast_path.put(
        request.auth, request.cache, key, request.body, replace=replace, expect_json=bool(expect), as_seen=as_seen
    )
    return _entry_answer(held, status)


@router.delete(ENTRY, response={204: None}, auth=BearerToken(WRITE, "remove"))
def remove_entry(request: ApiRequest, name: str, key: str, purge: bool = False, pinned: bool = False) -> HttpResponse:
    """Moves the entry to the trash. `Cacheapp-Note` says if another may answer in its place.

    A reply of a pinned run gives 409, unless an admin confirms with `pinned`.
    """
    removal = RegisteredHandle(request.auth, request.cache).remove([key], purge=purge, pinned=pinned)
    if not removal.keys:
        raise CacheMiss("The cache holds no entry under this key.")
    # A note may name a run, and a header holds only ASCII.
    note = printable(" ".join(removal.notes)).encode("ascii", "backslashreplace").decode()
    return HttpResponse(status=204, headers={"Cacheapp-Note": note} if note else {})


@router.post("/caches/{name}/remove", response=schemas.RemovedKeys, auth=BearerToken(WRITE, "remove"))
def remove_keys(request: ApiRequest, name: str, body: schemas.RemoveIn) -> dict[str, Any]:
    """Moves these entries to the trash, as one batch. `purge` and `pinned` take an admin."""
    refuse_unknown(request.GET, ())
    refuse_unknown(body.filter or (), filters.NAMES)
    rule = Filter.from_params(body.filter or {})
    done = RegisteredHandle(request.auth, request.cache).remove(
        body.keys, purge=bool(body.purge), rule=rule or "", pinned=bool(body.pinned)
    )
    return {"removed": done.count, "keys": list(done.keys), "batch": done.batch, "notes": done.notes}


@router.post(
    "/caches/{name}/lookup",
    auth=BearerToken(READ, "look_up"),
    openapi_extra=openapi.route(gives=openapi.schema(items=openapi.listed({"anyOf": [_STORED, {"type": "null"}]}))),
)
def look_up_batch(request: ApiRequest, name: str, body: schemas.LookupIn, expect: Expect = None) -> HttpResponse:
    """Up to 1,000 look-ups. The answers come in the same order, with null for a miss."""
    store, events, length = registry.counted_store(request.auth, request.cache), [], 0
    for wanted in body.items:
        events.append(event := store.peek(wanted.key, wanted.legacy_key, expect_json=bool(expect)))
        if event.error:
            store.record(event)
            raise event.error
        length += event.entry.length if event.entry else 0
        if length > _MOST_BATCH_TEXT and len(body.items) > 1:
            raise BadInput("The answers are larger than the limit of 64 MiB. Ask for fewer at once.", "too-large")
    for event in events:
        store.record(event)
    items = b",".join(wire.encode(event.entry) if event.entry else b"null" for event in events)
    return HttpResponse(b'{"items":[%s]}' % items, content_type="application/json")


@router.get(
    "/caches/{name}/entries",
    openapi_extra=openapi.route(gives=openapi.page_of(openapi.schema(wire.StoredEntry, EntryUse))),
)
def list_entries(
    request: ApiRequest,
    name: str,
    chosen: Query[Filter],
    sort: str = "date",
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 100,
    cursor: str = "",
) -> dict[str, Any]:
    """Browsing, newest first. It is not a look-up, and counts nothing."""
    cache, order = request.cache, Order.parse(sort)
    cache.store.require_present()
    ledger.flush()
    rows = Selection(cache, chosen).page(order, cursor, limit + 1)
    by_key = {row.key: row for row in rows[:limit]}
    items, length, last = [], 0, rows[limit - 1] if len(rows) > limit else None
    for details in read_details(cache, list(by_key)):
        items.append(_listed(details, by_key[details.key]))
        length += details.entry.length if details.entry else 0
        if length > _MOST_PAGE_TEXT:
            last = by_key[details.key]
            break
    return {"items": items, "next": last and order.cursor(last)}


@router.delete("/caches/{name}/entries", response=schemas.Removed, auth=BearerToken(ADMIN, "remove"))
def remove_entries(
    request: ApiRequest,
    name: str,
    chosen: Query[Filter],
    all: bool = False,
    purge: bool | Literal[""] = False,
    pinned: bool = False,
) -> schemas.Removed:
    """With `all=true`, clears the cache and resets its counters. With filters, removes what matches.

    If that would take replies of pinned runs it gives 409, unless `pinned` confirms it.
    """
    refuse_unknown(request.GET, ("all", "purge", "pinned", *filters.NAMES))
    Filter.from_given(request.GET)
    if all == bool(chosen):
        raise BadInput("Give either all=true or a filter, to say which entries to remove.")
    request.cache.store.require_changeable("remove")
    handle = RegisteredHandle(request.auth, request.cache)
    purge = bool(purge)
    if all:
        removal = handle.clear(purge=purge, pinned=pinned)
    else:
        removal = handle.remove(handle.matching(chosen), purge=purge, rule=chosen, pinned=pinned)
    return schemas.Removed(removed=removal.count, batch=removal.batch, notes=removal.notes)


def _entry_answer(entry: Entry, status: int = 200) -> HttpResponse:
    headers, content = fast_path.rendered(entry)
    return HttpResponse(content, status=status, headers=[*headers, ("Content-Length", str(len(content)))])


def _listed(details: EntryDetails, row: IndexedEntry) -> dict[str, Any]:
    if details.entry is None:
        shown = wire.to_json(Entry(details.key, Reply(ok=False))) | {"text": None}
    else:
        shown = wire.to_json(details.entry)
    unusable = {"code": details.reason.code, "message": details.reason.message} if details.reason else None
    codes = [finding.code for finding in details.findings]
    return shown | asdict(EntryUse(details.stored.size, row.hits, iso_time(row.last_used), codes, unusable))
