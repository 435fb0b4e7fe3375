"""A model's reply, and the entry that holds one."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from cacheapp.core import conversation, jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import Amount, Count, Label
from cacheapp.core.keys import is_legacy

_CUT_OFF = frozenset(
    {"length", "max_tokens", "max_output_tokens", "incomplete", "context_window", "model_context_window_exceeded"}
)

BILLED_COUNTS = (
    *("cache_write", "cache_write_1h", "input_audio", "input_image"),
    *("output_audio", "output_image", "web_searches"),
)
"""The fields of `Usage` that have prices of their own."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_input` is part of `input`, and `reasoning` is part of `output`."""

    input: Count | None = None
    output: Count | None = None
    reasoning: Count | None = None
    cached_input: Count | None = None
    provenance: str | None = None
    # The rest matters only for the price, and is read from a reply's HTTP body. Each count is part of one above.
    cache_write: Count | None = field(default=None, compare=False, repr=False)
    cache_write_1h: Count | None = field(default=None, compare=False, repr=False)
    input_audio: Count | None = field(default=None, compare=False, repr=False)
    input_image: Count | None = field(default=None, compare=False, repr=False)
    output_audio: Count | None = field(default=None, compare=False, repr=False)
    output_image: Count | None = field(default=None, compare=False, repr=False)
    web_searches: Count | None = field(default=None, compare=False, repr=False)
    tier: Label | None = field(default=None, compare=False, repr=False)
    """Such as `flex`, `priority` or `batch`. None for the standard one."""
    cost: Amount | None = field(default=None, compare=False, repr=False)
    """In dollars, where the provider says."""

    @property
    def total(self) -> int | None:
        if self.input is None and self.output is None:
            return None
        return (self.input or 0) + (self.output or 0)

    @classmethod
    def from_mapping(cls, counts: Mapping[str, Any]) -> "Usage":
        return cls(*map(counts.get, cls.__match_args__))


@dataclass(frozen=True, slots=True)
class Raw:
    """The provider's HTTP body, kept so that it can be replayed exactly."""

    api: str
    content_type: str
    body: str
    encoding: str | None = None
    """It is "base64" for a body that R's strings cannot hold: one that is not UTF-8, or has a NUL."""
    headers: tuple[tuple[str, str], ...] = ()
    """The few headers of the reply that programs read."""

    @classmethod
    def of(cls, api: str, content_type: str, data: bytes, headers: tuple[tuple[str, str], ...] = ()) -> "Raw":
        """The raw body whose `content` is `data`."""
        if b"\0" not in data:
            with suppress(UnicodeDecodeError):
                return cls(api, content_type, data.decode(), None, headers)
        return cls(api, content_type, base64.b64encode(data).decode(), "base64", headers)

    @property
    def content(self) -> bytes:
        """The bytes that the provider sent. Raises `BadInput` if `body` is not in its encoding."""
        if self.encoding not in (None, "base64"):
            raise BadInput(f"`raw` has the encoding {self.encoding!r:.40}; the only one is base64.")
        try:
            return base64.b64decode(self.body, validate=True) if self.encoding else self.body.encode()
        except ValueError:
            raise BadInput(f"The body in `raw` is not valid {self.encoding or 'Unicode'}.") from None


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
    media: tuple[str, ...] = ()
    """The type, size and hash of each image or piece of audio."""
    refusal: str = ""


class LazyParts(Parts):
    """Parts that are read on first use. Reading a long stream takes far longer than replaying it."""

    def __init__(self, read: Callable[[], Parts]) -> None:
        object.__setattr__(self, "_read", cache(read))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read(), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._read() == other)

    def __hash__(self) -> int:
        return hash(self._read())

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, tuple(getattr(self, name) for name in Parts.__match_args__)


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
    is_read: bool = field(default=False, compare=False, repr=False)
    """Whether the other fields have been read from `raw`."""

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


Context = tuple[tuple[str, str], ...]
"""What a key covers beside the request: its `scope`, the model's `weights`, and the `history` of its conversation."""


@dataclass(frozen=True, slots=True)
class KeptRequest:
    """The request that a reply answered, without its credentials."""

    url: str
    body: str
    """Its fields, as JSON text. Most look-ups never need them parsed."""
    headers: tuple[tuple[str, str], ...] = ()
    """Only those that its key covers."""
    draw: int = 0
    seconds: float | None = None
    """How long the call took."""
    alias: str | None = None
    """The name that stood for its host under the rules of the run that kept it."""
    context: Context = ()

    @property
    def host(self) -> str:
        """With its port. A kept URL has no user name."""
        return self.url.partition("://")[2].partition("/")[0]

    def fields(self) -> dict[str, Any]:
        """The body, parsed anew. It may be a stranger's, and what is no JSON object reads as an empty one."""
        with suppress(BadInput):
            return dict(jsontext.Node(jsontext.parse(self.body)).mapping)
        return {}


class ReplyRef(NamedTuple):
    """Names one reply for good, whatever lies under its key later. `reply` is the entry's `reply_hash`."""

    key: str
    reply: str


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
    request: KeptRequest | None = None
    as_seen: bool = False
    """Whether a run kept it against the usual rules. Only a run serves such an entry."""
    secret: str | None = None
    """Says which secret of its run or its request the reply repeats. Only the writer could know that."""
    counted_by_team: bool = field(default=False, compare=False)
    """Whether it came from behind a local cache, from a server that has counted the hit."""

    @property
    def legacy(self) -> bool:
        return is_legacy(self.key)

    @property
    def reply_hash(self) -> str:
        """The one definition of "the same reply": the SHA-256 of what a program is given.

        Over HTTP that is the body. It does not depend on who stored the entry, when, or with which request.
        """
        reply, usage = self.reply, self.reply.usage
        if reply.raw:
            return hashlib.sha256(reply.raw.content).hexdigest()
        given = [
            *(reply.text, reply.ok or self.as_seen, reply.model, normal_finish_reason(reply.finish_reason)),
            *(reply.served_model, reply.response_id, reply.fingerprint),
            *(usage.input, usage.output, usage.reasoning, usage.cached_input),
            *([] if reply.parts == NO_PARTS else astuple(reply.parts)),
        ]
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()

    @property
    def ref(self) -> ReplyRef:
        return ReplyRef(self.key, self.reply_hash)

    @property
    def has_prompt(self) -> bool:
        return self.prompt is not None or self.request is not None

    @property
    def length(self) -> int:
        """About how many characters it holds."""
        raw, asked = self.reply.raw, len(self.request.body) if self.request else 0
        return len(self.reply.text) + len(raw.body if raw else "") + len(str(self.prompt or "")) + asked

    def without_prompt(self) -> "Entry":
        return replace(self, prompt=None, request=None)

    def question(self) -> Any:
        """What was asked: the prompt, or else the messages of the kept request. None if neither was kept."""
        return conversation.prompt(self.request.fields()) if self.prompt is None and self.request else self.prompt


def only_adds_a_tail(new: Reply, old: Reply) -> bool:
    """A stream is stored at its end marker, and again if more bytes follow. That is still the one reply."""
    if not (old.raw and new.raw):
        return False
    is_longer = len(new.raw.body) > len(old.raw.body) and new.raw.body.startswith(old.raw.body)
    return is_longer and (new.text, new.parts) == (old.text, old.parts)


def normal_finish_reason(reported: str | None) -> str | None:
    """Normalise a finish reason. Every spelling of a cut-off reads as `length`."""
    return "length" if reported and reported.lower() in _CUT_OFF else reported


def reply_as_text(entry: Entry) -> str:
    """What an entry answers, for people to read. Replies that differ in an id or their reasoning may read alike."""
    reply = entry.reply
    lines = [reply.text] * bool(reply.text) if reply.ok or entry.as_seen else ["[failed call]", reply.text]
    lines += [f"[refusal] {reply.parts.refusal}"] * bool(reply.parts.refusal)
    lines += [f"[choice {number}] {text}" for number, text in enumerate(reply.parts.further_choices, 2)]
    lines += [f"[tool call] {call.name}({call.arguments})" for call in reply.parts.tool_calls]
    if reply.parts.embedding_sizes:
        lines.append(f"[embeddings] {reply.parts.embedding_summary}")
    return "\n".join([*lines, *(f"[media] {piece}" for piece in reply.parts.media)])
