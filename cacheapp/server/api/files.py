"""The routes that move entry files: in batches for push and pull, and whole for export and import."""

import os
import tempfile
from itertools import islice
from typing import Annotated, Any, Literal

from django.http import FileResponse, HttpResponse
from django.http.response import HttpResponseBase
from ninja import Query, Router
from pydantic import AfterValidator, BaseModel, Field

from cacheapp.core import keys
from cacheapp.core.errors import BadInput, CacheMiss, Unusable
from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_BATCH, MAX_LISTED, MIB
from cacheapp.formats import layout
from cacheapp.server.api.base import ApiRequest, BearerToken, refuse_unknown
from cacheapp.server.auth.access import ADMIN, READ, WRITE
from cacheapp.server.caches import exports, receiving, registry
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index import filters
from cacheapp.server.index.filters import Filter
from cacheapp.stores import bundle
from cacheapp.stores.reader import Reader, Stamps
from cacheapp.system import os_errors

router = Router(exclude_unset=True)
FILES = "/caches/{name}/files"
Key = Annotated[str, AfterValidator(keys.any_key)]
Reply = Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]

_READER = BearerToken(READ, "look_up")
_BUNDLE_BYTES, _MOST_SKIPS, _MOST_VERSIONS = 8 * MIB, 10_000, 100
_BINARY = {"schema": {"type": "string", "format": "binary"}}


class KeyList(BaseModel, strict=True):
    keys: list[Key] = Field(max_length=MAX_LISTED)


class KeyBatch(BaseModel, strict=True):
    keys: list[Key] = Field(max_length=MAX_BATCH)


class HashesIn(KeyBatch):
    replies: bool = False


class StampPage(BaseModel):
    stamps: dict[str, int | None] = Field(description="By key, a number that changes whenever the file does.")
    next: str | None = None


class FileHashes(BaseModel):
    sha256: str | None
    reply: str | None = Field(description="The same for the same reply, whoever stored it and when.")
    has_prompt: bool


class HashesOut(BaseModel):
    hashes: dict[str, FileHashes]


class VersionPaths(BaseModel):
    paths: list[str]


class TombstonesOut(BaseModel):
    batches: dict[str, list[str]]


class RefusedFile(BaseModel):
    key: str
    reason: str
    message: str


class ReceiptOut(BaseModel):
    stored: list[str]
    prompted: list[str] = Field(description="Entries that were there already, and have now gained their prompts.")
    refused: list[RefusedFile] = Field(description="A key that is in neither list was there already.")


class ImportedOut(BaseModel):
    copied: int
    already_there: int
    skipped: list[dict[str, str]] = Field(description="The first 10,000, each with `where`, `reason` and `message`.")
    skipped_count: int
    runs: int
    without_prompt: int
    prompts_added: int
    versions: int = Field(description="Replies kept for the copied runs, beside the entries under their keys.")


def _takes(content_type: str) -> dict[str, Any]:
    return {"requestBody": {"content": {content_type: _BINARY}}}


def _gives(*content_types: str) -> dict[str, Any]:
    return {"responses": {200: {"description": "OK", "content": dict.fromkeys(content_types, _BINARY)}}}


@router.get(FILES, response=StampPage, auth=_READER)
def list_files(request: ApiRequest, name: str, cursor: str = "00") -> dict[str, Any]:
    """Every entry file as it is on the disk now, in pages of whole shards."""
    if not layout.is_shard(cursor):
        raise BadInput(f"{cursor!r:.60} is not a cursor. Use the `next` of an earlier page.")
    found: Stamps = {}
    with os_errors.translated(f"read {name}"):
        for shard, stamps in _reader(request).stamps_by_shard(layout.SHARDS[int(cursor, 16) :]):
            if len(found) >= MAX_LISTED:
                return {"stamps": found, "next": shard}
            found |= stamps
    return {"stamps": found, "next": None}


@router.post(FILES, response=ReceiptOut, auth=BearerToken(WRITE, "write"), openapi_extra=_takes(bundle.CONTENT_TYPE))
def store_files(request: ApiRequest, name: str, keep_removed: bool = True, as_versions: bool = False) -> dict[str, Any]:
    """Store a bundle of up to 1,000 files. A purged reply is refused, and with `keep_removed` any removed one.

    With `as_versions` they answer no look-up, and are kept for as long as a run's record names them.
    """
    options = {"keep_removed": keep_removed, "as_versions": as_versions}
    receipt = receiving.receive(request.auth, request.cache, request.body, **options)
    refused = [{"key": key, "reason": reason, "message": text} for key, (reason, text) in receipt.refused.items()]
    return {"stored": sorted(receipt.stored), "prompted": sorted(receipt.prompted), "refused": refused}


@router.post(FILES + "/stamps", response=StampPage, auth=_READER)
def find_files(request: ApiRequest, name: str, body: KeyList) -> dict[str, Any]:
    """Which of these keys have a file. The others are missing."""
    with os_errors.translated(f"read {name}"):
        return {"stamps": _reader(request).stamps_of(body.keys)}


@router.post(FILES + "/hashes", response=HashesOut, auth=_READER)
def hash_files(request: ApiRequest, name: str, body: HashesIn) -> dict[str, Any]:
    """The hashes of these entries' files, and with `replies` of their replies."""
    reader = _reader(request)
    with os_errors.translated(f"read {name}"):
        found = reader.hashes(list(reader.stamps_of(body.keys)), replies=body.replies)
    return {"hashes": {key: each._asdict() for key, each in found.items()}}


@router.post(FILES + "/fetch", auth=_READER, openapi_extra=_gives(bundle.CONTENT_TYPE))
def fetch_files(request: ApiRequest, name: str, body: KeyBatch) -> HttpResponse:
    """A bundle of these files, byte for byte. It ends at about 8 MiB: `Cacheapp-Covered` says after how many keys."""
    reader, packed, covered = _reader(request), bytearray(), len(body.keys)
    with os_errors.translated(f"read {name}"):
        held = reader.stamps_of(body.keys)
        for record in reader.read_all(key for key in dict.fromkeys(body.keys) if key in held):
            packed += bundle.pack(record.key, record.data, record.problem and record.problem[1])
            if len(packed) >= _BUNDLE_BYTES:
                covered = body.keys.index(record.key) + 1
                break
    return HttpResponse(bytes(packed), content_type=bundle.CONTENT_TYPE, headers={"Cacheapp-Covered": str(covered)})


@router.get(FILES + "/replies/{key}", auth=_READER, openapi_extra=_gives(bundle.CONTENT_TYPE))
def fetch_replies(request: ApiRequest, name: str, key: str, reply: Reply = "") -> HttpResponse:
    """A bundle of the entry under a key and its earlier versions, or only the first with this reply's hash."""
    _reader(request)
    held = islice(request.cache.store.replies_under(keys.any_key(key), reply or None), 1 if reply else _MOST_VERSIONS)
    packed = b"".join(bundle.pack(key, each.stored.data) for each in held)
    return HttpResponse(packed, content_type=bundle.CONTENT_TYPE)


@router.post(FILES + "/versions", response=VersionPaths, auth=_READER)
def find_versions(request: ApiRequest, name: str, body: KeyList) -> dict[str, Any]:
    """The earlier versions under these keys. A path ends with the key and the start of the reply's hash."""
    _reader(request)
    return {"paths": sorted(request.cache.store.version_paths(body.keys))}


@router.get(FILES + "/tombstones", response=TombstonesOut, auth=_READER)
def list_tombstones(request: ApiRequest, name: str) -> dict[str, Any]:
    """By removal, the replies that were removed: each a key, a dot and the start of its hash."""
    _reader(request)
    return {"batches": {batch: list(lines) for batch, lines in request.cache.store.tombstones().by_batch.items()}}


@router.get(FILES + "/run-checksums", auth=_READER, openapi_extra=_gives("text/plain"))
def get_run_checksums(request: ApiRequest, name: str) -> HttpResponse:
    """The lines that a freeze would now write for the records of runs and the earlier versions."""
    _reader(request)
    with os_errors.translated(f"read {name}"):
        return HttpResponse(b"".join(request.cache.store.run_checksums()), content_type="text/plain")


@router.get(FILES + "/SHA256SUMS", auth=_READER, openapi_extra=_gives("text/plain"))
def get_checksums(request: ApiRequest, name: str) -> HttpResponseBase:
    """The list as it was written at the freeze, or 404 `miss` if the cache is not frozen."""
    _reader(request)
    try:
        file = request.cache.store.open_checksums()
    except Unusable as error:
        raise BadInput(f"The frozen list of {name} cannot be read. {error}") from None
    if file is None:
        raise CacheMiss("The cache is not frozen.")
    return FileResponse(file, content_type="text/plain")


@router.get("/caches/{name}/export", openapi_extra=_gives("application/jsonl", "text/csv", "application/zip"))
def export_entries(
    request: ApiRequest,
    name: str,
    chosen: Query[Filter],
    format: Literal["jsonl", "csv", "zip"] = "jsonl",
    no_prompts: bool = False,
    calls: bool = False,
) -> HttpResponseBase:
    """All entries, or those that the filters match, as `cacheapp export` writes them. With `calls`, a run's calls."""
    refuse_unknown(request.GET, ("format", "no_prompts", "calls", *filters.NAMES))
    Filter.from_given(request.GET)
    if calls:
        return exports.download_calls(request.cache, chosen, format, prompts=not no_prompts)
    return exports.download(
        request.cache, RegisteredHandle(request.auth, request.cache).select(chosen, prompts=not no_prompts), format
    )


@router.post(
    "/caches/{name}/import",
    response=ImportedOut,
    auth=BearerToken(ADMIN, "write"),
    openapi_extra=_takes("application/octet-stream"),
)
def import_entries(request: ApiRequest, name: str) -> dict[str, Any]:
    """The body is a file that `cacheapp import` takes: an archive, JSON Lines or a JSON array."""
    request.cache.store.require_changeable("write")
    declared = 0 if "cacheapp.chunked" in request.META else int(request.META.get("CONTENT_LENGTH") or 0)
    with os_errors.translated("take the file"), tempfile.TemporaryDirectory(prefix="cacheapp-") as folder:
        with open(path := os.path.join(folder, "upload"), "wb") as file:
            while chunk := request.read(MIB):
                if max(file.tell() + len(chunk), declared) > MAX_ARCHIVE_BYTES:
                    raise BadInput(f"The body is larger than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB.", "too-large")
                file.write(chunk)
        imported = RegisteredHandle(request.auth, request.cache).import_from(path, "The body")
    told = imported.to_json(_MOST_SKIPS)
    return told | {"skipped": list(told["skipped"]), "skipped_count": len(imported.skipped)}


def _reader(request: ApiRequest) -> Reader:
    registry.require_trusted(request.cache)
    return request.cache.store.reader()
