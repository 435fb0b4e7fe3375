"""What the API modules share: safe access to a stranger's JSON, and one vocabulary of finish reasons."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cacheapp.core.reply import Parts, Reply, ToolCall, Usage
from cacheapp.core.wire import MAX_INTEGER

STOP, TOOL_CALLS, LENGTH, FILTERED, ERROR = "stop", "tool_calls", "length", "content_filter", "error"


class Node:
    """A place in parsed JSON. What is missing or of the wrong type reads as empty, never as an error."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getitem__(self, name: str) -> "Node":
        return Node(self.value.get(name) if isinstance(self.value, dict) else None)

    def __iter__(self) -> Iterator["Node"]:
        return map(Node, self.value if isinstance(self.value, list | tuple) else ())

    def __bool__(self) -> bool:
        return bool(self.value)

    @property
    def text(self) -> str:
        if not isinstance(self.value, str):
            return ""
        # A JSON escape can spell half of a surrogate pair, which no page or file can hold.
        if self.value.isascii():
            return self.value
        return self.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    @property
    def count(self) -> int | None:
        return self.value if type(self.value) is int and 0 <= self.value <= MAX_INTEGER else None

    @property
    def mapping(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}


@dataclass(frozen=True, slots=True)
class Stream:
    """A streamed body's events. `done` is SSE's `[DONE]`; `cut_off` is an unfinished last event."""

    events: list[Node]
    done: bool = False
    cut_off: bool = False


@dataclass(frozen=True, slots=True)
class Api:
    """`fold` turns a stream into the body of a plain reply, and says whether it had its proper end."""

    read: Callable[[Node], Reply]
    fold: Callable[[Stream], tuple[Any, bool]] | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    finish: str | None
    tool_calls: Sequence[ToolCall] = ()
    reasoning: str = ""


def tool_call(name: Node, arguments: Node) -> ToolCall:
    if isinstance(arguments.value, str):
        return ToolCall(name.text, arguments.text)
    given = {} if arguments.value is None else arguments.value
    return ToolCall(name.text, Node(json.dumps(given, ensure_ascii=False, default=str)).text)


def finish(reported: Node, vocabulary: Mapping[str, str]) -> str | None:
    """Our word for a provider's finish value. One that we do not know is kept, and is not whole."""
    return vocabulary.get(reported.text, reported.text or None)


def joined(pieces: Sequence[Node], names: Sequence[str]) -> dict[str, str]:
    """For each name, the strings that a stream sent piece by piece."""
    return {
        name: "".join(piece[name].value for piece in pieces if isinstance(piece[name].value, str)) for name in names
    }


def total(*counts: Node) -> int | None:
    known = [count.count for count in counts if count.count is not None]
    return min(sum(known), MAX_INTEGER) if known else None


def reported(
    input: int | None, output: int | None, reasoning: int | None = None, cached_input: int | None = None
) -> Usage:
    known = input is not None or output is not None
    return Usage(input, output, reasoning, cached_input, "reported" if known else None)


def reply(body: Node, choices: Sequence[Choice], usage: Usage, *, model: str = "model", id: str = "id") -> Reply:
    """The first choice's text, with the worst finish of any: one bad choice spoils the reply."""
    first = choices[0] if choices else Choice("", None)
    reason = next((choice.finish for choice in choices if choice.finish not in (STOP, TOOL_CALLS)), first.finish)
    if body["error"]:
        reason = ERROR
    elif reason == STOP and first.tool_calls:
        reason = TOOL_CALLS
    return Reply(
        text=first.text,
        model=body[model].text or None,
        finish_reason=reason,
        usage=usage,
        ok=reason in (STOP, TOOL_CALLS, LENGTH),
        response_id=body[id].text or None,
        fingerprint=body["system_fingerprint"].text or None,
        parts=Parts(
            tool_calls=tuple(call for choice in choices for call in choice.tool_calls),
            further_choices=tuple(choice.text for choice in choices[1:]),
            reasoning=first.reasoning,
        ),
    )
