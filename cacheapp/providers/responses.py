"""OpenAI Responses."""

import re
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import ERROR, FILTERED, LENGTH, STOP, Api, Choice, Stream

_STATUS = {"completed": STOP, "failed": ERROR, "cancelled": ERROR}
_INCOMPLETE = {"max_output_tokens": LENGTH, "max_messages": LENGTH, "reasoning_deadline_exceeded": LENGTH}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def read(body: Node) -> Reply:
    items = list(body["output"])
    messages = [item for item in items if item["type"].text == "message"]
    answers = [item for item in messages if item["phase"].text != "commentary"] or messages
    calls = [item for item in items if item["type"].text.endswith("_call")]
    choice = Choice(
        text="".join(part["text"].text for item in answers for part in item["content"]),
        finish=_finish(body, messages),
        tool_calls=[
            base.tool_call(call["name"] or call["type"], call["arguments"] or call["input"] or call["action"])
            for call in calls
        ],
        reasoning="\n\n".join(part["text"].text for item in items for part in item["summary"]),
    )
    usage = body["usage"]
    counts = base.reported(
        usage["input_tokens"].count,
        usage["output_tokens"].count,
        usage["output_tokens_details"]["reasoning_tokens"].count,
        usage["input_tokens_details"]["cached_tokens"].count,
    )
    return base.reply(body, [choice], counts)


def _finish(body: Node, messages: list[Node]) -> str | None:
    if any(part["type"].text == "refusal" for item in messages for part in item["content"]):
        return FILTERED
    if body["status"].text == "incomplete":
        return base.finish(body["incomplete_details"]["reason"], _INCOMPLETE) or LENGTH
    if any(item["error"] or item["status"].text == "failed" for item in body["output"]):
        return ERROR
    if any(item["status"].text == "incomplete" for item in body["output"]):
        return LENGTH
    return base.finish(body["status"], _STATUS)


def fold(stream: Stream) -> tuple[Any, bool]:
    """The last event repeats the whole response, but a streaming client shows the pieces. Both must agree."""
    last = next((event for event in reversed(stream.events) if event["type"].text in _LAST_EVENTS), Node(None))
    deltas = [event for event in stream.events if event["type"].text == "response.output_text.delta"]
    streamed = Node(base.joined(deltas, ("delta",))["delta"]).text
    messages = [item for item in last["response"]["output"] if item["type"].text == "message"]
    final = "".join(part["text"].text for item in messages for part in item["content"])
    failed = any(event["type"].text == "error" for event in stream.events)
    return last["response"].value, bool(last) and not failed and streamed in ("", final)


def _names_state(body: Node) -> str | None:
    if body["prompt"]:
        return "prompt"
    # A reference may leave out its type.
    kinds = (item["type"].text or item["role"].text or "item_reference" for item in body["input"] if item["id"])
    return "input" if "item_reference" in kinds else None


RESPONSES = Api(
    name="responses",
    path="responses",
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"type": ?"response\.completed"|event: ?response\.completed'),
    state_fields=("background", "conversation", "previousresponseid"),
    names_state=_names_state,
)
