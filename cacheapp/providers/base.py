"""What a model API's module supplies, and the helpers that build a reply in one vocabulary of finish reasons."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_INTEGER
from cacheapp.core.media import describe
from cacheapp.core.reply import NO_USAGE, Parts, Reply, ToolCall, Usage

STOP, TOOL_CALLS, LENGTH, FILTERED, ERROR = "stop", "tool_calls", "length", "content_filter", "error"
# Servers of open models report a natural end with these, whichever API they imitate.
_STOPS = dict.fromkeys(("eos", "eos_token", "stop_sequence"), STOP)
_TIERS = ("batch", "flex", "priority", "fast", "ultrafast")
_ERROR_FIELDS = frozenset({"message", "Message", "__type", "code", "status", "statusCode", "id", "request_id"})
NAMES_A_MODEL = ("model messages",)
"""As `shapes`: only a body that names a model and asks it something."""
DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")
# AWS's Signature Version 4, in a URL. Its headers need no list, since only named headers are keyed.
SIGNING_SECRETS = ("X-Amz-Credential", "X-Amz-Signature", "X-Amz-Security-Token")
SIGNING_PARAMETERS = (*SIGNING_SECRETS, "X-Amz-Algorithm", "X-Amz-Date", "X-Amz-Expires", "X-Amz-SignedHeaders")


@dataclass(frozen=True, slots=True)
class Stream:
    """A streamed body's events. `done` is SSE's `[DONE]`; `cut_off` is an unfinished last event."""

    events: list[Node]
    done: bool = False
    cut_off: bool = False
    irregular: bool = False
    """Whether the framing breaks the rules though nothing is missing, as when the last blank line is left out."""


class End(Enum):
    """How a stream ended."""

    PROPER = auto()
    """As its API specifies."""
    IRREGULAR = auto()
    """With the reply finished, but in a way that does not prove it whole."""
    MISSING = auto()


def _openai_error(status: int, code: str, message: str) -> object:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def plain_error(status: int, code: str, message: str) -> dict[str, str]:
    """An error with its message at the top, where the SDKs of AWS and Cohere look."""
    return {"message": message, "__type": f"Cacheapp{code.title().replace('-', '')}"}


def is_error(body: Node) -> bool:
    """Whether a body or an event reports an error, in any of the usual shapes."""
    fields = body.mapping
    if fields.get("error") or "error" in (fields.get("type"), fields.get("object")) or body["Output"]["__type"]:
        return True
    if fields.get("errors") and not fields.get("success"):
        return True
    return (
        fields.keys() <= _ERROR_FIELDS and any(body[name].text for name in ("message", "Message", "__type"))
    ) or fields.keys() == {"detail"}


def never(body: Node) -> bool:
    return False


def _has_json_format(body: Node) -> bool:
    form = body["response_format"] or body["text"]["format"] or body["output_config"]["format"] or body["output_format"]
    return form["type"].text in ("json_schema", "json_object")


@dataclass(frozen=True, slots=True, kw_only=True)
class Api:
    """One model API. The defaults are OpenAI's conventions, which most others follow."""

    name: str
    path: str
    """A pattern for the end of the path. Its groups give a `model`, a `conversation` and a request for a `stream`."""
    shapes: tuple[str, ...] = ()
    """For a path that a program's own app may have too: the sets of fields, any of which makes a body a model call.

    A body that names a model and asks it something always is one.
    """
    read: Callable[[Node], Reply]
    read_whole: Callable[[str, bytes], Reply] | None = None
    """Reads every body, in place of `read`."""
    sends_lists: bool = False
    """Whether a JSON array is a plain reply, and not the events of a stream."""
    read_bytes: Callable[[str, bytes], Reply | None] = lambda media_type, data: None
    """Reads a body that is neither JSON nor a stream, such as audio. None if this API sends no such body."""
    fold: Callable[[Stream], tuple[Any, End]] | None = None
    """Turns a stream into the body of a plain reply, and says how it ended."""
    is_unfinished: Callable[[Node], bool] = never
    """Whether a body says, in this API's own way, that the work failed or still goes on."""
    end_marker: re.Pattern[bytes] | None = None
    """Where a client may stop reading a stream. Inside a reply's text, quotes and line ends are escaped."""
    ends_at_close: bool = False
    """Whether more of the reply may follow the marker, so that only the connection's close ends it."""
    streams_by_default: bool = False
    expects_json: Callable[[Node], bool] = _has_json_format
    state_fields: tuple[str, ...] = ()
    """Top-level fields that name something which the provider holds, in lower case and without underscores."""
    names_state: Callable[[Node], str | None] = lambda body: None
    """Finds any other field of a request that does."""
    side_effect: Callable[[Node], str | None] = lambda body: None
    """Finds the field by which a request only changes something at the provider."""
    ordinary_fields: tuple[str, ...] = ()
    """Fields that are `state_fields` of another API, and mean something else in this one."""
    reply_headers: tuple[str, ...] = ()
    """Request headers that change the reply in this API alone."""
    volatile_parameters: tuple[str, ...] = ()
    key_header: str = "authorization"
    error: Callable[[int, str, str], object] = _openai_error
    """One of our own errors in this API's shape, so that its SDK shows the message."""
    error_event: bytes = b""
    """What precedes such an error in a stream of server-sent events."""
    stream_error: Callable[[str], object] | None = None
    """The event for an error's message, where the SDK would skip an event in the shape of `error`."""


class Role(Enum):
    """What a request is for. All but the first go with a model call, and only a run keeps them."""

    CALL = auto()
    CREATE = auto()
    """Makes something that costs little or nothing, such as a file or a conversation."""
    JOB = auto()
    """Starts paid work that is fetched later, such as a batch."""
    RESULT = auto()
    """Fetches a job's state or results, which no longer change once it has ended."""
    ABOUT = auto()
    """Reads or deletes what was made."""
    LIST = auto()
    """Asks a server what it serves."""


class Route(NamedTuple):
    """What the method and the path of a request say."""

    api: Api
    model: str | None = None
    streams: bool = False
    conversation: str | None = None
    role: Role = Role.CALL

    @classmethod
    def of(cls, api: Api, match: re.Match[str], role: Role = Role.CALL) -> "Route":
        named = match.groupdict()
        return cls(api, named.get("model"), bool(named.get("stream")), named.get("conversation"), role)


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    finish: str | None
    tool_calls: Sequence[ToolCall] = ()
    reasoning: str = ""
    media: Sequence[str] = ()
    refusal: str = ""


def tool_call(name: Node, arguments: Node) -> ToolCall:
    if isinstance(arguments.value, str):
        return ToolCall(name.text, arguments.text)
    given = {} if arguments.value is None else arguments.value
    return ToolCall(name.text, Node(json.dumps(given, ensure_ascii=False, default=str)).text)


def finish(reported: Node, vocabulary: Mapping[str, str]) -> str | None:
    """Our word for a provider's finish value. One that we do not know is kept, and is not whole."""
    return vocabulary.get(reported.text) or _STOPS.get(reported.text) or reported.text or None


def joined(pieces: Sequence[Node], names: Sequence[str]) -> dict[str, str]:
    """For each name, the strings that a stream sent piece by piece."""
    return {
        name: "".join(piece[name].value for piece in pieces if isinstance(piece[name].value, str)) for name in names
    }


def total(*counts: Node) -> int | None:
    known = [count.count for count in counts if count.count is not None]
    return min(sum(known), MAX_INTEGER) if known else None


def reported(
    input: int | None,
    output: int | None,
    reasoning: int | None = None,
    cached_input: int | None = None,
    **billing: Any,
) -> Usage:
    known = input is not None or output is not None
    return Usage(input, output, reasoning, cached_input, "reported" if known else None, **billing)


def tier(*reported: Node) -> str | None:
    """The service tier that a reply names, unless that is the standard one."""
    names = (each.text.lower().removeprefix("on_demand_").removeprefix("service_tier_") for each in reported)
    return next((name for name in names if name in _TIERS), None)


def reported_cost(usage: Node) -> float | None:
    """The dollars that OpenRouter, Perplexity or xAI say a call cost."""
    fields = usage.mapping
    if "cost" not in fields and "cost_in_usd_ticks" not in fields:
        return None
    parts: list[Any] = [(usage["cost"]["total_cost"] if usage["cost"].mapping else usage["cost"]).value]
    # With the user's own key, OpenRouter's cost is only its fee.
    if usage["is_byok"]:
        parts.append(usage["cost_details"]["upstream_inference_cost"].value)
    if type(ticks := usage["cost_in_usd_ticks"].value) in (int, float) and 0 <= ticks < 1e16:
        parts.append(ticks / 1e10)
    known = [each for each in parts if type(each) in (int, float) and 0 <= each < 1e6]
    return float(sum(known)) if known else None


def reply(body: Node, choices: Sequence[Choice], usage: Usage, *, model: str = "model", id: str = "id") -> Reply:
    """The first choice's text, with the worst finish of any: one bad choice spoils the reply."""
    lead = choices[0] if choices else Choice("", None)
    reason = next((choice.finish for choice in choices if choice.finish not in (STOP, TOOL_CALLS)), lead.finish)
    if body["error"]:
        reason = ERROR
    elif reason == STOP and lead.tool_calls:
        reason = TOOL_CALLS
    return Reply(
        text=lead.text,
        model=body[model].text or None,
        finish_reason=reason,
        usage=usage,
        ok=reason in (STOP, TOOL_CALLS, LENGTH),
        response_id=body[id].text or None,
        fingerprint=body["system_fingerprint"].text or None,
        parts=Parts(
            tool_calls=tuple(call for choice in choices for call in choice.tool_calls),
            further_choices=tuple(choice.text for choice in choices[1:]),
            reasoning=lead.reasoning,
            media=tuple(piece for choice in choices for piece in choice.media),
            refusal=lead.refusal,
        ),
    )


def result(body: Node, text: str | None, usage: Usage = NO_USAGE, media: Sequence[str] = ()) -> Reply:
    """The reply of an API that has no finish values. `text` is None if the body lacks what the API promises."""
    whole = reply(body, [Choice(text or "", None, media=media)], usage)
    return replace(whole, ok=text is not None and not body["error"])


def first(items: Node) -> Node:
    return next(iter(items), Node(None))


def media_reply(kind: str, data: bytes) -> Reply:
    """The reply whose whole body is an image or audio."""
    return Reply(parts=Parts(media=(describe(kind, data),)))
