"""Mistral's conversations, which the provider holds from their first turn."""

import re
from collections import defaultdict
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import STOP, Api, Choice, End, Stream


def read(body: Node) -> Reply:
    outputs = list(body["outputs"])
    contents = [output["content"] for output in outputs if output["type"].text == "message.output"]
    choice = Choice(
        text="".join(
            content.text or "".join(part.text or part["text"].text for part in content) for content in contents
        ),
        finish=STOP if outputs else None,
        tool_calls=[
            base.tool_call(each["name"], each["arguments"]) for each in outputs if each["type"].text == "function.call"
        ],
    )
    counts = base.reported(body["usage"]["prompt_tokens"].count, body["usage"]["completion_tokens"].count)
    model = next((output["model"].text for output in outputs if output["model"]), None)
    return base.reply(Node({**body.mapping, "model": model}), [choice], counts, id="conversation_id")


def fold(stream: Stream) -> tuple[Any, End]:
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        if event["type"].text.endswith(".delta"):
            pieces[event["output_index"].count or 0].append(event)
        elif event["type"].text.startswith("conversation."):
            body.update(event.mapping)
    body["outputs"] = [
        {
            **events[0].mapping,
            **base.joined(events, ("arguments",)),
            "type": events[0]["type"].text.removesuffix(".delta"),
            "content": [event["content"].value for event in events],
        }
        for _, events in sorted(pieces.items())
    ]
    return body, End.PROPER if body.get("type") == "conversation.response.done" else End.MISSING


CONVERSATIONS = Api(
    name="mistral-conversations",
    path=r"v1/conversations(?:/(?P<conversation>[\w-]+)(?:/restart)?)?",
    shapes=("inputs", "tool_confirmations"),
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"type": ?"conversation\.response\.done"'),
    expects_json=base.never,
    names_state=lambda body: "conversation",
)
