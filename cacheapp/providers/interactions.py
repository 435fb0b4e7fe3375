"""Gemini's Interactions."""

import re
from collections import defaultdict
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, gemini
from cacheapp.providers.base import ERROR, LENGTH, STOP, TOOL_CALLS, Api, Choice, End, Stream

_STATUS = {
    "completed": STOP,
    "requires_action": TOOL_CALLS,
    **dict.fromkeys(("incomplete", "budget_exceeded", "requires_continuation"), LENGTH),
    **dict.fromkeys(("failed", "cancelled"), ERROR),
}


def read(body: Node) -> Reply:
    # Before there were steps, the parts were listed as outputs.
    steps = [step for step in body["steps"] or body["outputs"] if step["type"].text != "user_input"]
    parts = [part for step in steps for part in (step["content"] if step["type"].text == "model_output" else [step])]
    choice = Choice(
        text="".join(part["text"].text for part in parts if part["type"].text == "text"),
        finish=base.finish(body["status"], _STATUS),
        tool_calls=[
            base.tool_call(step["name"], step["arguments"]) for step in steps if step["type"].text == "function_call"
        ],
        reasoning="".join(part["text"].text for step in steps for part in step["summary"]),
        media=[media.encoded(part["mime_type"].text, part["data"].text) for part in parts if part["data"].text],
    )
    usage = body["usage"]
    counts = base.reported(
        base.total(usage["total_input_tokens"], usage["total_tool_use_tokens"]),
        base.total(usage["total_output_tokens"], usage["total_thought_tokens"]),
        usage["total_thought_tokens"].count,
        usage["total_cached_tokens"].count,
        input_audio=gemini.tokens_of("audio", usage["input_tokens_by_modality"]),
        output_audio=gemini.tokens_of("audio", usage["output_tokens_by_modality"]),
        output_image=gemini.tokens_of("image", usage["output_tokens_by_modality"]),
        tier=base.tier(body["service_tier"]),
    )
    return base.reply(body, [choice], counts)


def fold(stream: Stream) -> tuple[Any, End]:
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        body.update(event["interaction"].mapping)
        if piece := event["step"] or event["delta"]:
            pieces[event["index"].count or 0].append(piece)
    body["steps"] = body.get("steps") or [_fold_step(pieces[index]) for index in sorted(pieces)]
    has_ended = any(event["event_type"].text.startswith("interaction.complete") for event in stream.events)
    return body, End.PROPER if has_ended else End.MISSING


def _fold_step(pieces: list[Node]) -> dict[str, Any]:
    first = pieces[0]
    if first["type"].text == "function_call":
        return {
            **first.mapping,
            "arguments": base.joined(pieces, ("arguments",))["arguments"] or first["arguments"].value,
        }
    if first["type"].text == "thought":
        return {"type": "thought", "summary": [piece["content"].value for piece in pieces]}
    kind = "user_input" if first["type"].text == "user_input" else "model_output"
    return {"type": kind, "content": [part.value for part in (*first["content"], *pieces)]}


INTERACTIONS = Api(
    name="interactions",
    path="interactions",
    shapes=("agent input", "previous_interaction_id", "model continuation_token"),
    read=read,
    fold=fold,
    is_unfinished=lambda body: body["status"].text in ("queued", "in_progress", "failed", "cancelled"),
    end_marker=re.compile(rb'"event_type": ?"interaction\.completed?"|' + base.DONE.pattern),
    expects_json=base.never,
    state_fields=("previousinteractionid",),
    names_state=lambda body: next((name for name in ("agent", "environment") if body[name]), None),
    key_header=gemini.GENERATE.key_header,
    error=gemini.GENERATE.error,
)
