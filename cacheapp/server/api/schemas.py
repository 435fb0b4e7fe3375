"""The bodies that only REST has. Entries, runs and counts are defined where the rest of cacheapp reads them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from cacheapp.core import keys
from cacheapp.core.limits import MAX_BATCH, MAX_INTEGER
from cacheapp.server import names


def _whole(value: object) -> object:
    """R writes whole numbers as doubles, so 12.0 is as good as 12."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Tokens = Annotated[int | None, Field(ge=0, le=MAX_INTEGER), BeforeValidator(_whole)]
Quantity = str | int | float | None
Verdict = Literal["clean", "review", "unsafe"]


class Options(BaseModel, strict=True, extra="forbid"):
    """A body in which an unknown field is refused: a misspelt `dry_run` would remove entries."""


class ProblemDocument(BaseModel):
    type: str
    title: str
    status: int
    code: str
    detail: str


class CacheIn(Options):
    name: str = Field(pattern=f"^{names.PATTERN}$")
    keep_prompts: bool | None = False


class CachePatch(Options):
    frozen: bool | None = None
    trusted: bool | None = None
    keep_prompts: bool | None = None


class Keys(BaseModel):
    key: Annotated[str, AfterValidator(keys.any_key), Field(json_schema_extra={"pattern": f"^({keys.KEY_PATTERN})$"})]
    legacy_key: Annotated[str | None, AfterValidator(lambda key: keys.legacy_key(key) if key else None)] = None


class LookupIn(BaseModel):
    items: list[Keys] = Field(max_length=MAX_BATCH)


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


class RestoredOut(BaseModel):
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


class FindingOut(BaseModel):
    code: str
    severity: Literal["danger", "warning", "note"]
    path: str | None
    key: str | None
    message: str


class AuditOut(BaseModel):
    verdict: Verdict
    digest: str | None
    format: str
    entries: int
    frozen: bool
    caches: list[str]
    contents: dict[str, Any]
    recording: dict[str, int] | None
    findings: list[FindingOut]
    leaves_out_runs: bool = Field(False, description="Whether it has records of runs that the digest does not cover.")
    accepted: list[FindingOut] = Field([], description="Findings that do not count toward the verdict.")
