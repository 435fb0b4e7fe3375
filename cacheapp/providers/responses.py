"""OpenAI Responses, and the compaction of a conversation."""

import re
from typing import Any

from cacheapp.core import media, wording
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply, Usage
from cacheapp.providers import base
from cacheapp.providers.base import ERROR, FILTERED, LENGTH, STOP, Api, Choice, End, Stream

_STATUS = {"completed": STOP, "failed": ERROR, "cancelled": ERROR}
_INCOMPLETE = {"max_output_tokens": LENGTH, "max_messages": LENGTH, "reasoning_deadline_exceeded": LENGTH}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")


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
        reasoning="\n\n".join(part["text"].text for item in items for part in _thoughts(item)),
        media=[media.encoded("image", call["result"].text) for call in calls if _is_image(call)],
        refusal="".join(part["refusal"].text for item in messages for part in item["content"]),
    )
    searches = sum(
        call["type"].text == "web_search_call" and call["action"]["type"].text in ("", "search") for call in calls
    )
    counts = read_usage(body["usage"], web_searches=searches or None, tier=base.tier(body["service_tier"]))
    return base.reply(body, [choice], counts)


def _thoughts(item: Node) -> list[Node]:
    return [*item["summary"], *(part for part in item["content"] if part["type"].text == "reasoning_text")]


def _is_image(call: Node) -> bool:
    return call["type"].text == "image_generation_call" and bool(call["result"].text)


def read_usage(usage: Node, **billing: Any) -> Usage:
    return base.reported(
        usage["input_tokens"].count,
        usage["output_tokens"].count,
        usage["output_tokens_details"]["reasoning_tokens"].count,
        usage["input_tokens_details"]["cached_tokens"].count,
        cache_write=usage["input_tokens_details"]["cache_write_tokens"].count,
        input_image=usage["input_tokens_details"]["image_tokens"].count or None,
        output_image=usage["output_tokens_details"]["image_tokens"].count or None,
        cost=base.reported_cost(usage),
        **billing,
    )


def _read_compaction(body: Node) -> Reply:
    """The summary itself is encrypted, so the text only counts the items."""
    items = body["output"].value
    text = f"Compacted to {wording.counted(len(items), 'item')}." if isinstance(items, list) else None
    return base.result(body, text, read_usage(body["usage"]))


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


def fold(stream: Stream) -> tuple[Any, End]:
    """The last event repeats the whole response, but a streaming client shows the pieces. Both must agree."""
    last = next((event for event in reversed(stream.events) if event["type"].text in _LAST_EVENTS), Node(None))
    deltas = [event for event in stream.events if event["type"].text == "response.output_text.delta"]
    streamed = Node(base.joined(deltas, ("delta",))["delta"]).text
    messages = [item for item in last["response"]["output"] if item["type"].text == "message"]
    final = "".join(part["text"].text for item in messages for part in item["content"])
    body = last["response"].mapping
    if not last or last["type"].text == "response.failed":
        return body, End.MISSING
    agrees = streamed in ("", final) and last["type"].text != "response.done"
    if not body.get("output"):
        # Some servers send each item once, and leave them out of the last event.
        items = [event["item"].value for event in stream.events if event["type"].text == "response.output_item.done"]
        body = {**body, "output": items}
    return body, End.PROPER if agrees else End.IRREGULAR


def _names_state(body: Node) -> str | None:
    if body["prompt"]:
        return "prompt"
    # A reference may leave out its type.
    kinds = (item["type"].text or item["role"].text or "item_reference" for item in body["input"] if item["id"])
    return "input" if "item_reference" in kinds else None


RESPONSES = Api(
    name="responses",
    path="responses",
    shapes=("model instructions", "model previous_response_id", "model conversation"),
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"type": ?"response\.(?:completed|incomplete)"|event: ?response\.(?:completed|incomplete)'),
    is_unfinished=lambda body: body["status"].text in ("queued", "in_progress", "failed", "cancelled"),
    state_fields=("background", "conversation", "previousresponseid"),
    names_state=_names_state,
)
COMPACT = Api(
    name="compact", path="responses/compact", read=_read_compaction, expects_json=base.never, names_state=_names_state
)


def items_of_turn(request: Node, reply: Node) -> list[Any]:
    """What a turn added to its conversation, in a form that another conversation takes."""
    asked = [{"role": "user", "content": request["input"].text}] if request["input"].text else request["input"].value
    items = [*Node(asked), *reply["output"]]
    return [
        item.value
        if item["type"].text == "reasoning"
        else {name: item.mapping[name] for name in item.mapping if name != "id"}
        for item in items
        if item["type"].text != "reasoning" or item["encrypted_content"]
    ]
