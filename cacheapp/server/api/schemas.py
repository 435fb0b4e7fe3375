"""The bodies that REST takes and gives. Each class both checks them and describes them in the OpenAPI document."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from cacheapp import providers
from cacheapp.core import keys, wire
from cacheapp.core.counts import COUNTERS, MAX_COUNT
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_BATCH, MAX_INTEGER
from cacheapp.core.reply import Entry
from cacheapp.server import names


def _whole(value: object) -> object:
    """R writes whole numbers as doubles, so 12.0 is as good as 12."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _only_item(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


Tokens = Annotated[int | None, Field(ge=0, le=MAX_INTEGER), BeforeValidator(_whole)]
Count = Annotated[int | None, Field(ge=0, le=MAX_COUNT), BeforeValidator(_whole)]
Quantity = str | int | float | None
Verdict = Literal["clean", "review", "unsafe"]


class Options(BaseModel, strict=True, extra="forbid"):
    """A body in which an unknown field is refused: a misspelt `dry_run` would remove entries."""


class Problem(BaseModel):
    type: str
    title: str
    status: int
    code: str
    detail: str


class CacheOut(BaseModel):
    name: str
    format: str
    frozen: bool
    trusted: bool
    entries: int = Field(description="Entry files, usable or not.")
    bytes: int = Field(description="The sum of their sizes.")
    disk_bytes: int | None = Field(description="What the cache takes on the disk, trash included, as last measured.")
    trash_bytes: int | None
    hits: int
    misses: int
    writes: int
    legacy_hits: int
    hit_rate: float | None = Field(description="Null when no look-up is recorded.")
    missing: bool
    indexing: bool = Field(description="While true, `entries` and `bytes` are still growing.")
    keep_prompts: bool
    verdict: Verdict | None = Field(description="Of the last audit.")
    digest: str | None = Field(None, description="Given when a PATCH freezes or trusts the cache.")


class CacheList(BaseModel):
    items: list[CacheOut]


class CacheIn(Options):
    name: str = Field(pattern=f"^{names.PATTERN}$")
    keep_prompts: bool | None = False


class CachePatch(Options):
    frozen: bool | None = None
    trusted: bool | None = None
    keep_prompts: bool | None = None


class Usage(BaseModel, strict=True):
    input: Tokens = None
    output: Tokens = None
    reasoning: Tokens = None
    cached_input: Tokens = None
    provenance: str | None = None


class Raw(BaseModel, strict=True):
    api: str = Field(description=", ".join(providers.APIS))
    content_type: str | None = "application/json"
    body: str
    encoding: str | None = Field(None, description="base64, for a body that is not text.")
    headers: dict[str, str] | None = Field(None, description="The few that programs read, such as token counts.")


class KeptRequest(BaseModel, strict=True):
    url: str
    body: dict[str, Any]
    headers: dict[str, str] | None = Field(None, description="Only those that the key covers.")
    draw: Tokens = 0
    seconds: float | None = Field(None, description="How long the call took.")
    alias: str | None = None
    context: dict[str, str] | None = Field(None, description="What else its key covers: scope, weights or history.")


class EntryFields(BaseModel, strict=True):
    text: str | None = Field(None, description="Needed, unless there is `raw`.")
    ok: bool | None = True
    model: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    status: Tokens = None
    served_model: str | None = None
    response_id: str | None = None
    fingerprint: str | None = None
    created: str | None = Field(None, description="ISO 8601. By default, now.")
    raw: Raw | None = None
    prompt: Any = Field(None, description="Kept only if the cache keeps prompts, as is the next.")
    request: KeptRequest | None = None
    as_seen: bool | None = Field(False, description="Kept by a run against the usual rules, and served only to runs.")


class EntryIn(EntryFields):
    def to_entry(self, key: str) -> Entry:
        return wire.build_entry(keys.current_key(key), self.model_dump())


class EntryOut(EntryFields):
    """The last four fields are present only in other tools' entries that have them."""

    key: str
    legacy: bool
    stored_by: str | None
    tool_calls: list[dict[str, str]] | None = None
    further_choices: list[str] | None = None
    embeddings: dict[str, Any] | None = None
    expires: str | None = None


class Reason(BaseModel):
    code: str
    message: str


class ListedEntry(EntryOut):
    bytes: int
    hits: int
    last_used: str | None
    findings: list[str]
    unusable: Reason | None = Field(description="Why a look-up treats this file as a miss.")


class EntryPage(BaseModel):
    items: list[ListedEntry]
    next: str | None


class Keys(BaseModel):
    key: Annotated[str, AfterValidator(keys.any_key), Field(json_schema_extra={"pattern": f"^({keys.KEY_PATTERN})$"})]
    legacy_key: Annotated[str | None, AfterValidator(lambda key: keys.legacy_key(key) if key else None)] = None


class LookupIn(BaseModel):
    items: list[Keys] = Field(max_length=MAX_BATCH)


class LookupOut(BaseModel):
    items: list[EntryOut | None]


class Removed(BaseModel):
    removed: int
    batch: str | None = Field(description="The trash batch, for `restore`.")
    notes: list[str] = Field(description="What may answer in place of the removed entries.")


class RemoveIn(Options):
    keys: list[str]
    purge: bool | None = False
    pinned: bool | None = False
    filter: dict[str, str] | None = Field(None, description="A purge also deletes the old copies that match this.")


class RemovedKeys(Removed):
    keys: list[str]


class RestoreIn(Options):
    batch: str | None = None
    replace: bool | None = Field(default=False, description="Entries that now have the batch's keys go to the trash.")


class Restored(BaseModel):
    restored: int
    skipped: int
    lifted: int = Field(default=0, description="Tombstones lifted, for a batch whose entries are gone for good.")


class PruneIn(Options):
    older_than: Quantity = Field(None, examples=["30d"])
    unused_for: Quantity = Field(None, examples=["8w"])
    max_size: Quantity = Field(None, examples=["500MB"])
    keep_runs: list[str] | None = Field(None, description="What these runs used stays. With no limit, all else goes.")
    dry_run: bool | None = False
    purge: bool | None = False


class Pruned(Removed):
    matched: int
    undated: int = Field(description="Entries that stay because their age is not known.")
    bytes: int
    dry_run: bool


class UsageReport(BaseModel, strict=True):
    """One run's running totals, such as the row of R's `hr_cache_stats()`. Other fields are ignored."""

    hits: Count = 0
    misses: Count = 0
    writes: Count = 0
    legacy_hits: Count = 0
    saved: Any = Field(None, description="By model: `hits`, and the `input`, `cached_input` and `output` tokens.")

    @model_validator(mode="before")
    @classmethod
    def _unbox(cls, body: object) -> object:
        """jsonlite writes a data frame as a list of rows, and a number as a list of one."""
        body = _only_item(body)
        return {name: _only_item(value) for name, value in body.items()} if isinstance(body, dict) else body

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set.isdisjoint(COUNTERS):
            raise BadInput(f"A usage report needs at least one of {', '.join(COUNTERS)}.")
        if (self.legacy_hits or 0) > (self.hits or 0):
            raise BadInput("`legacy_hits` is more than `hits`, which includes them.")
        return self


class Finding(BaseModel):
    code: str
    severity: Literal["danger", "warning", "note"]
    path: str | None
    key: str | None
    message: str


class Report(BaseModel):
    verdict: Verdict
    digest: str | None
    format: str
    entries: int
    frozen: bool
    caches: list[str]
    contents: dict[str, Any]
    recording: dict[str, int] | None
    findings: list[Finding]
    leaves_out_runs: bool = Field(False, description="Whether it has records of runs that the digest does not cover.")
    accepted: list[Finding] = Field([], description="Findings that do not count toward the verdict.")
