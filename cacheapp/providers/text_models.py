"""The plain text completions of Titan, Llama, Mistral, AI21, PaLM, early Claude and Hugging Face's TGI."""

from collections import defaultdict
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import FILTERED, LENGTH, STOP, Choice, End, Stream

FINISH = {
    **dict.fromkeys(("FINISH", "FINISHED", "STOP_CRITERIA_MET", "endoftext", "end_turn"), STOP),
    **dict.fromkeys(("LENGTH", "max_tokens", "model_length"), LENGTH),
    "CONTENT_FILTERED": FILTERED,
}
_LISTS = ("results", "outputs", "completions", "predictions")
_TEXTS = ("outputText", "generation", "completion", "generated_text", "text", "content")


def read(body: Node) -> Reply:
    items = _items(body)
    counts = base.reported(
        base.total(body["inputTextTokenCount"], body["prompt_token_count"]),
        base.total(
            body["generation_token_count"], body["totalOutputTextTokenCount"], *(item["tokenCount"] for item in items)
        ),
    )
    if body["prompt"]["tokens"]:
        # AI21 lists the tokens, and gives no count.
        counts = base.reported(
            _length(body["prompt"]["tokens"]), sum(_length(item["data"]["tokens"]) for item in items)
        )
    return base.reply(body, [Choice(_text(item), base.finish(_finish(item), FINISH)) for item in items], counts)


def fold(stream: Stream) -> tuple[Any, End]:
    """Each event is a small reply of its own, and the last has the finish value."""
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        body.update({name: value for name, value in event.mapping.items() if value and name not in _LISTS})
        for position, item in enumerate(_items(event)):
            pieces[position].append(item)
    body["results"] = results = [
        {"text": "".join(map(_text, items)), "stop_reason": next(filter(None, map(_finish, items)), Node(None)).value}
        for items in pieces.values()
    ]
    return body, End.PROPER if results and all(result["stop_reason"] for result in results) else End.MISSING


def _length(tokens: Node) -> int:
    return len(tokens.value) if isinstance(tokens.value, list) else 0


def _items(body: Node) -> list[Node]:
    return [item for name in _LISTS for item in body[name]] or [body]


def _text(item: Node) -> str:
    holder = item["data"] or base.first(item["candidates"]) or item
    return holder.text or next(filter(None, (holder[name].text for name in _TEXTS)), "")


def _finish(item: Node) -> Node:
    return (
        item["completionReason"]
        or item["stop_reason"]
        or item["finishReason"]["reason"]
        or item["details"]["finish_reason"]
    )
