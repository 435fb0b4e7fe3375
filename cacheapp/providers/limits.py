"""Refuses a body with more choices, parts or results than can be read in a few seconds."""

from collections.abc import Iterable
from typing import Any

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node

MAX_LIST = 50_000
MAX_ITEMS = 500_000
"""Over all of a body's lists, or all of a stream's events."""

# The lists that are read item by item. Others, such as vectors and log-probabilities, cost next to nothing.
_READ_LISTS = frozenset(
    {"choices", "candidates", "generations", "completions", "output", "outputs", "predictions", "results", "data"}
    | {"content", "parts", "pieces", "tool_calls", "summary", "thinking", "text", "reasoning_details", "bytes"}
    | {"images", "artifacts", "audio", "audio_data", "pages", "records", "rankings", "embeddings", "videoEmbeddings"}
)


def check_items(events: Iterable[Node]) -> None:
    """Raise `BadInput` if these events of a stream, or this one plain body, are past a limit."""
    waiting: list[Any] = [event.value for event in events]
    count = len(waiting)
    while waiting and count <= MAX_ITEMS:
        value = waiting.pop()
        for name, item in value.items() if isinstance(value, dict) else ():
            if isinstance(item, dict) and name != "logprobs":
                waiting.append(item)
            elif isinstance(item, list) and name in _READ_LISTS:
                if len(item) > MAX_LIST:
                    raise BadInput(f"past the limit of {MAX_LIST:,} items in `{name}`", "too-large")
                count += len(item)
                waiting += item
    if count > MAX_ITEMS:
        raise BadInput(f"past the limit of {MAX_ITEMS:,} events, choices and parts", "too-large")
