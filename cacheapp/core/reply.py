"""A model's reply, and the entry that holds one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.keys import is_legacy


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_input` is part of `input`, and `reasoning` is part of `output`."""

    input: int | None = None
    output: int | None = None
    reasoning: int | None = None
    cached_input: int | None = None
    provenance: str | None = None

    @property
    def total(self) -> int | None:
        if self.input is None and self.output is None:
            return None
        return (self.input or 0) + (self.output or 0)

    @classmethod
    def from_mapping(cls, counts: Mapping[str, Any]) -> "Usage":
        return cls(**{part.name: counts.get(part.name) for part in fields(cls)})


@dataclass(frozen=True, slots=True)
class Raw:
    """The provider's HTTP body, kept so that it can be replayed exactly."""

    api: str
    content_type: str
    body: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Parts:
    """What a reply holds beside its text. In a harnessr entry this is read from `raw`."""

    tool_calls: tuple[ToolCall, ...] = ()
    further_choices: tuple[str, ...] = ()
    embedding_sizes: tuple[int, ...] = ()
    embedding_summary: str = ""
    """The first few numbers, and a hash that differs whenever any of them does."""
    reasoning: str = ""


NO_USAGE = Usage()
NO_PARTS = Parts()


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answered. `cached` is true when it came out of a cache."""

    text: str = ""
    model: str | None = None
    finish_reason: str | None = None
    usage: Usage = NO_USAGE
    ok: bool = True
    status: int | None = None
    served_model: str | None = None
    response_id: str | None = None
    fingerprint: str | None = None
    raw: Raw | None = field(default=None, repr=False)
    parts: Parts = field(default=NO_PARTS, repr=False)
    cached: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        # SDKs give None for absent text or usage, and a dict is the natural way to write usage.
        if self.text is None:
            object.__setattr__(self, "text", "")
        if not isinstance(self.usage, Usage):
            object.__setattr__(self, "usage", Usage.from_mapping(self.usage or {}))

    def json(self) -> Any:
        """The text, parsed. Raises `ValueError` if it is not JSON."""
        try:
            return jsontext.parse(self.text)
        except BadInput as error:
            raise BadInput(f"The reply is {error}.", "broken-json") from None


@dataclass(frozen=True, slots=True)
class Entry:
    """A reply under its key. Times are in Unix seconds, and `prompt` is any JSON value."""

    key: str
    reply: Reply
    created: float | None = None
    prompt: Any = None
    stored_by: str | None = None
    expires: float | None = None
    """Only other tools' entries expire."""

    @property
    def legacy(self) -> bool:
        return is_legacy(self.key)
