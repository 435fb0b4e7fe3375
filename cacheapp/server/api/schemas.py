"""The shapes that the OpenAPI document describes.

Bodies are checked by `core.wire` and the services, which the client and `import` use too.
These classes only describe them, and a test holds the two together.
"""

from typing import Annotated, Any, Literal

from ninja import Field, Schema

from cacheapp.core.counts import MAX_COUNT
from cacheapp.core.limits import MAX_BATCH
from cacheapp.core.wire import MAX_INTEGER
from cacheapp.server.services import names

Tokens = Annotated[int | None, Field(ge=0, le=MAX_INTEGER)]
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Verdict = Literal["clean", "review", "unsafe"]


class Problem(Schema):
    type: str
    title: str
    status: int
    code: str
    detail: str


class CacheOut(Schema):
    name: str
    format: str
    frozen: bool
    trusted: bool
    entries: int = Field(description="Entry files, usable or not.")
    bytes: int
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


class CacheList(Schema):
    items: list[CacheOut]


class CacheIn(Schema):
    name: str = Field(pattern=f"^{names.PATTERN}$")
    keep_prompts: bool = False


class CachePatch(Schema):
    frozen: bool | None = None
    trusted: bool | None = None
    keep_prompts: bool | None = None


class Usage(Schema):
    input: Tokens = None
    output: Tokens = None
    reasoning: Tokens = None
    cached_input: Tokens = None
    provenance: str | None = None


class Raw(Schema):
    api: str = Field(description="chat, completions, responses, embeddings, anthropic, gemini or ollama")
    content_type: str = "application/json"
    body: str


class EntryIn(Schema):
    text: str
    ok: bool = True
    model: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    status: Tokens = None
    served_model: str | None = None
    response_id: str | None = None
    fingerprint: str | None = None
    created: str | None = Field(None, description="ISO 8601. By default, now.")
    raw: Raw | None = None
    prompt: Any = Field(None, description="Kept only if the cache keeps prompts.")


class EntryOut(EntryIn):
    """The last four fields are present only in other tools' entries that have them."""

    key: str
    legacy: bool
    stored_by: str | None
    tool_calls: list[dict[str, str]] | None = None
    further_choices: list[str] | None = None
    embeddings: dict[str, Any] | None = None
    expires: str | None = None


class Reason(Schema):
    code: str
    message: str


class ListedEntry(EntryOut):
    text: str | None  # type: ignore[assignment]
    bytes: int
    hits: int
    last_used: str | None
    findings: list[str]
    unusable: Reason | None = Field(description="Why a look-up treats this file as a miss.")


class EntryPage(Schema):
    items: list[ListedEntry]
    next: str | None


class Keys(Schema):
    key: str = Field(pattern="^([0-9a-f]{64}|[0-9a-f]{16})$")
    legacy_key: str | None = Field(None, pattern="^[0-9a-f]{16}$")


class LookupIn(Schema):
    items: list[Keys] = Field(max_length=MAX_BATCH)


class LookupOut(Schema):
    items: list[EntryOut | None]


class Removed(Schema):
    removed: int
    batch: str | None = Field(description="The trash batch, for `restore`.")
    notes: list[str] = Field(description="What may answer in place of the removed entries.")


class RestoreIn(Schema):
    batch: str | None = None


class Restored(Schema):
    restored: int
    skipped: int


class PruneIn(Schema):
    older_than: str | float | None = Field(None, examples=["30d"])
    unused_for: str | float | None = Field(None, examples=["8w"])
    max_size: str | float | None = Field(None, examples=["500MB"])
    dry_run: bool = False
    purge: bool = False


class Pruned(Removed):
    matched: int
    bytes: int
    dry_run: bool


class UsageReport(Schema):
    hits: Count = 0
    misses: Count = 0
    writes: Count = 0
    legacy_hits: Count = 0


class Finding(Schema):
    code: str
    severity: Literal["danger", "warning", "note"]
    path: str | None
    key: str | None
    message: str


class Report(Schema):
    verdict: Verdict
    digest: str | None
    format: str
    entries: int
    frozen: bool
    contents: dict[str, Any]
    recording: dict[str, int] | None
    findings: list[Finding]


class Message(Schema):
    role: str
    content: str


class HarnessrRequest(Schema):
    scheme: Literal["harnessr"] = "harnessr"
    api: Literal["responses", "chat", "backend"]
    base_url: str
    model: str
    max_output: int = Field(ge=0, le=MAX_INTEGER)
    messages: list[Message]
    temperature: float | None = None
    client_id: str | None = None
    reply_schema: Any = Field(None, alias="schema")
    schema_name: str = "result"
    extra_body: Any = None
    extra: Any = None
    effort: str | None = None
    draw_index: int = Field(0, ge=0, le=MAX_INTEGER)


class SkillBenchRequest(Schema):
    scheme: Literal["skill-bench"]
    provider: str | None
    model: str | None
    system_prompt: str | None
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    temperature: float | None = None
    provider_config: dict[str, Any] | None = None
