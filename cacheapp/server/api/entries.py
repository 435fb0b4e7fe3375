"""The routes for entries: look up, store, list and remove."""

from typing import Annotated, Any, Literal

from django.http import HttpResponse, HttpResponseNotModified
from django.utils.http import parse_etags
from ninja import Field, Query, Router, Schema

from cacheapp.core import keys, wire
from cacheapp.core.errors import BadInput, CacheMiss
from cacheapp.core.limits import MAX_BATCH, MAX_BYTES
from cacheapp.core.reply import Entry, Reply
from cacheapp.server.api import schemas
from cacheapp.server.api.description import body
from cacheapp.server.api.exchange import NO_ENTRY, ApiRequest, answer, read_json, refuse_unknown, rendered
from cacheapp.server.models import IndexedEntry
from cacheapp.server.services import caches, changes, filters, lookups, presence
from cacheapp.server.services.access import ADMIN, WRITE
from cacheapp.server.services.browse import Order, Selection
from cacheapp.server.services.entries import Examined, examine
from cacheapp.server.services.filters import Filter
from cacheapp.server.services.ledger import ledger

router = Router()

ENTRY = "/caches/{name}/entries/{key}"
Expect = Literal["json"] | None
_MOST_BATCH_TEXT = 2 * MAX_BYTES


class Filters(Schema):
    q: str = ""
    model: str = ""
    finish_reason: str = ""
    key_kind: Literal["", "current", "legacy"] = ""
    finding: str = ""
    stored_by: str = ""
    usable: Literal["", "yes", "no"] = ""
    since: str = ""
    until: str = ""


@router.get(ENTRY, response={200: schemas.EntryOut, 304: None})
def look_up_entry(
    request: ApiRequest, name: str, key: str, legacy_key: str | None = None, expect: Expect = None
) -> HttpResponse:
    """A look-up: counted as a hit or a miss. With `expect=json`, a reply that does not parse is a miss."""
    cache, counted = caches.recent(request.auth, name), request.method == "GET"
    found = lookups.look_up(request.auth, cache, key, legacy_key or None, expect_json=bool(expect), count=counted)
    if found is None:
        raise CacheMiss(NO_ENTRY)
    response = _entry_answer(found)
    held = [tag.removeprefix("W/") for tag in parse_etags(request.META.get("HTTP_IF_NONE_MATCH", ""))]
    if response["ETag"] in held or "*" in held:
        return HttpResponseNotModified(headers={"ETag": response["ETag"]})
    return response


@router.api_operation(["HEAD"], ENTRY, response={200: None, 304: None})
def check_entry(
    request: ApiRequest, name: str, key: str, legacy_key: str | None = None, expect: Expect = None
) -> HttpResponse:
    """Whether a look-up would hit. This is not counted."""
    return look_up_entry(request, name, key, legacy_key, expect)


@router.put(ENTRY, response={201: schemas.EntryOut, 200: schemas.EntryOut}, openapi_extra=body(schemas.EntryIn))
def store_entry(request: ApiRequest, name: str, key: str, replace: bool = False, expect: Expect = None) -> HttpResponse:
    """The first writer wins: 201 and this entry, or 200 and the earlier one. `replace` overwrites."""
    cache = caches.recent(request.auth, name, WRITE)
    cache.require_writable()
    entry = wire.from_json(keys.current_key(key), read_json(request))
    written = lookups.put_noting_refusal(request.auth, cache, entry, overwrite=replace, expect_json=bool(expect))
    return _entry_answer(written.entry, 201 if written.stored and not replace else 200)


@router.delete(ENTRY, response={204: None})
def remove_entry(request: ApiRequest, name: str, key: str, purge: bool = False) -> HttpResponse:
    """Moves the entry to the trash. `Cacheapp-Note` says if another may answer in its place."""
    cache = caches.get(request.auth, name, WRITE)
    cache.require_writable()
    removal = changes.remove(request.auth, cache, [keys.any_key(key)], purge=purge)
    if not removal.keys:
        raise CacheMiss("The cache holds no entry under this key.")
    return HttpResponse(status=204, headers={"Cacheapp-Note": " ".join(removal.notes)} if removal.notes else {})


@router.post("/caches/{name}/lookup", response=schemas.LookupOut, openapi_extra=body(schemas.LookupIn))
def look_up_batch(request: ApiRequest, name: str, expect: Expect = None) -> HttpResponse:
    """Up to 1,000 look-ups. The answers come in the same order, with null for a miss."""
    cache = caches.recent(request.auth, name)
    cache.require_writable()
    lookups.require_trusted(cache)
    wanted, found, length = _batch_keys(read_json(request)), [], 0
    for key, legacy_key in wanted:
        entry = lookups.look_up(request.auth, cache, key, legacy_key, expect_json=bool(expect), count=False)
        found.append(entry)
        length += _text_length(entry)
        if length > _MOST_BATCH_TEXT:
            raise BadInput("The answers are larger than the limit of 64 MiB. Ask for fewer at once.", "too-large")
    for (key, _), entry in zip(wanted, found, strict=True):
        ledger.lookup(request.auth, cache, key, entry)
    return answer({"items": [entry and wire.to_json(entry) for entry in found]})


@router.get("/caches/{name}/entries", response=schemas.EntryPage)
def list_entries(
    request: ApiRequest,
    name: str,
    chosen: Query[Filters],
    sort: str = "date",
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 100,
    cursor: str = "",
) -> HttpResponse:
    """Browsing, newest first. It is not a look-up, and counts nothing."""
    cache, order = caches.get(request.auth, name), Order.parse(sort)
    presence.require(cache)
    ledger.flush()
    rows = Selection(cache, Filter.from_params(chosen.dict())).page(order, cursor, limit + 1)
    by_key = {row.key: row for row in rows[:limit]}
    items, length, last = [], 0, rows[limit - 1] if len(rows) > limit else None
    for examined in examine(cache, list(by_key)):
        items.append(_listed(examined, by_key[examined.key]))
        length += _text_length(examined.entry)
        if length > MAX_BYTES:
            last = by_key[examined.key]
            break
    return answer({"items": items, "next": last and order.cursor(last)})


@router.delete("/caches/{name}/entries", response=schemas.Removed)
def remove_entries(
    request: ApiRequest, name: str, chosen: Query[Filters], all: bool = False, purge: str = ""
) -> HttpResponse:
    """With `all=true`, clears the cache and resets its counters. With filters, removes what matches."""
    cache, matching = caches.get(request.auth, name, ADMIN), Filter.from_params(chosen.dict())
    cache.require_writable()
    # A misspelt filter must not widen what is removed.
    refuse_unknown(request.GET, ("all", "purge", *filters.NAMES))
    if all == bool(matching):
        raise BadInput("Give either all=true or a filter, to say which entries to remove.")
    if purge.lower() not in ("", "true", "false", "1", "0"):
        raise BadInput("`purge` must be true or false.")
    for_good = purge.lower() in ("true", "1")
    if all:
        return answer(changes.clear(request.auth, cache, purge=for_good).to_json())
    return answer(changes.remove_matching(request.auth, cache, matching, purge=for_good).to_json())


def _entry_answer(entry: Entry, status: int = 200) -> HttpResponse:
    content, headers = rendered(entry)
    return HttpResponse(content, status=status, headers=[*headers, ("Content-Length", str(len(content)))])


def _batch_keys(given: Any) -> list[tuple[str, str | None]]:
    items = given.get("items") if isinstance(given, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) and "key" in item for item in items):
        raise BadInput('The body must be {"items": [{"key": ...}, ...]}.')
    if len(items) > MAX_BATCH:
        raise BadInput(f"There are {len(items):,} items, past the limit of {MAX_BATCH:,} in one batch.")
    return [
        (keys.any_key(item["key"]), keys.legacy_key(item["legacy_key"]) if item.get("legacy_key") else None)
        for item in items
    ]


def _text_length(entry: Entry | None) -> int:
    if entry is None:
        return 0
    raw = entry.reply.raw
    return len(entry.reply.text) + len(raw.body if raw else "") + len(str(entry.prompt or ""))


def _listed(examined: Examined, row: IndexedEntry) -> dict[str, Any]:
    if examined.entry is None:
        shown = wire.to_json(Entry(examined.key, Reply(ok=False))) | {"text": None}
    else:
        shown = wire.to_json(examined.entry)
    reason = examined.reason
    return shown | {
        "bytes": examined.record.size,
        "hits": row.hits,
        "last_used": wire.iso_time(row.last_used),
        "findings": [finding.code for finding in examined.findings],
        "unusable": reason and {"code": reason.code, "message": reason.message},
    }
