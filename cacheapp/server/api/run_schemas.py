"""The bodies of the routes for runs."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from cacheapp.core.limits import MAX_BATCH
from cacheapp.server.api.schemas import KeptRequest, Tokens, Usage


class Flags(BaseModel, strict=True):
    offline: bool = False
    refresh: bool = False
    one_draw: bool = False
    no_prompts: bool = False
    host: list[str] = []
    ignore: list[str] = []
    mask: list[str] = []
    alias: dict[str, str] = {}
    mask_in: dict[str, list[str]] = {}
    unordered: list[str] = []
    header: list[str] = []
    passed: list[str] = []
    replicate: str | None = None
    continues: str | None = Field(default=None, description="The id of the run whose counts it goes on from.")
    replay: str | None = Field(default=None, description="The id of the run that it replays.")


class RunIn(BaseModel, strict=True):
    name: str | None = None
    command: list[str] = []
    started: str = Field(description="ISO 8601, as are the next two.")
    updated: str | None = None
    ended: str | None = Field(None, description="Null while it runs, and if it was killed.")
    exit_status: int | None = None
    source: str = Field("command", description="command, python, proxy or recording")
    flags: Flags = Flags()
    key_variables: list[str] = Field([], description="The names of the providers' keys that it had.")
    user: str | None = Field(None, description="Who ran it. This and the next three are only claims.")
    commit: str | None = None
    tree_changed: bool | None = Field(None, description="Whether a file that git tracks differed from the commit.")
    clients: list[str] = Field([], description="The User-Agent of each client that made a call.")
    process: str | None = Field(None, description="Names its process, until it ends.")
    key_version: int = Field(1, description="From 2 on, keys may cover a scope, weights and a history.")
    weights: dict[str, str] = Field({}, description="What each self-hosted server said that it serves.")
    hosts: list[str] = Field([], description="Those that it sent model calls to.")
    reached: list[str] = Field([], description="The hosts that were sent something that is not cached.")
    refused: list[str] = Field([], description="Those that it refused, being offline.")
    cloud_project: str | None = Field(None, description="The project in its calls to Vertex.")
    was_signalled: bool = False
    kept: int = Field(0, description="The uploads, jobs, lists and redirects. These are not counted as calls.")
    calls: int = Field(0, description="Given at the end. A record that holds fewer is known to be damaged.")


class NamedRun(RunIn):
    id: str


class RunOut(NamedRun):
    state: Literal["running", "ended", "interrupted", "open"]
    calls: int = Field(description="The sum of the next three, unless the record is damaged.")
    hits: int
    misses: int
    uncached: int = Field(description="Calls whose replies no cache would keep, such as errors.")
    spent: float | None = Field(description="Dollars, without the `unpriced` calls. Null if no price is known.")
    saved: float | None
    unpriced: int
    repeats: int = Field(description="Calls that were not the first of their group.")
    borrowed: int = Field(description="Hits on an entry under another key than the call's own.")
    replicate: str | None


class RunPage(BaseModel):
    items: list[RunOut]
    next: str | None


class RunDeleted(BaseModel):
    versions: int = Field(description="The earlier versions that went with it, since no other run names them.")


class CallUsage(Usage):
    cache_write: Tokens = None
    cache_write_1h: Tokens = None


class RunCall(BaseModel, strict=True):
    time: str
    key: str
    draw: Tokens = 0
    outcome: Literal["hit", "miss", "uncached", "kept"]
    reason: str | None = Field(None, description="Why the reply was not stored.")
    seconds: float = 0
    host: str | None = None
    model: str | None = None
    usage: CallUsage | None = None
    cost: float | None = None
    group: str = Field("", description="The same for all draws of one request.")
    own_key: str | None = Field(None, description="Its own key, where an entry under another key answered it.")
    scope: str | None = Field(None, description="What its sample is for, where that is part of its key.")
    caller: str | None = Field(None, description="Names the task or thread that made it.")
    served_model: str | None = None
    reply: str | None = Field(None, description="The SHA-256 of the reply that the program got.")
    request: KeptRequest | None = None
    cause: dict[str, Any] | None = Field(None, description="Why it missed, in the form of an explanation.")


class CallsIn(BaseModel):
    items: list[RunCall] = Field(max_length=MAX_BATCH)


class CallPage(BaseModel):
    items: list[RunCall]
    next: str | None


class WhyIn(CallsIn):
    run: NamedRun


class Difference(BaseModel):
    path: str
    was: Any
    now: Any


class Explanation(BaseModel):
    key: str
    reason: Literal["changed", "new-draw", "removed", "not-stored", "new"]
    nearest: str | None = Field(description="The key of the most similar kept request.")
    differences: list[Difference]
    message: str = Field(description="The same for all misses with one cause.")
    flag: str | None = Field(description="What to add to `cacheapp run` to make it hit.")
    follows: str | None = Field(description="The key of the earlier miss that this one followed from.")


class Explanations(BaseModel):
    explanations: list[Explanation]


class Why(RunOut, Explanations):
    pass
