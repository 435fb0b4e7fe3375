"""Amazon Bedrock's Converse and its token count. Nova's own bodies have the same shape."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import anthropic, base, scoring
from cacheapp.providers.base import ERROR, FILTERED, Api, Choice, End, Stream

FINISH = {
    **anthropic.FINISH,
    **dict.fromkeys(("guardrail_intervened", "content_filtered"), FILTERED),
    **dict.fromkeys(("malformed_model_output", "malformed_tool_use"), ERROR),
}
# An ARN has slashes of its own.
MODEL = r"model/(?P<model>arn:[\w:-]+(?:/[\w.:-]+){1,4}|[\w.:@-]+)"
REPLY_HEADERS = tuple(f"x-amzn-bedrock-{name}" for name in ("guardrailidentifier", "guardrailversion", "trace"))


def read(body: Node) -> Reply:
    blocks = list(body["output"]["message"]["content"])
    calls = [block["toolUse"] for block in blocks if block["toolUse"]]
    choice = Choice(
        text="".join(part["text"].text for block in blocks for part in (block, *block["citationsContent"]["content"])),
        finish=base.finish(body["stopReason"], FINISH),
        tool_calls=[base.tool_call(call["name"], call["input"]) for call in calls],
        reasoning="".join(block["reasoningContent"]["reasoningText"]["text"].text for block in blocks),
        media=[
            media.encoded(kind, *(piece.text for piece in (data, *data)))
            for block in blocks
            for kind in ("image", "audio", "video")
            if (data := block[kind]["source"]["bytes"])
        ],
    )
    usage = body["usage"]
    cached, written = (
        usage[f"cache{how}InputTokens"] or usage[f"cache{how}InputTokenCount"] for how in ("Read", "Write")
    )
    counts = base.reported(
        base.total(usage["inputTokens"], cached, written),
        usage["outputTokens"].count,
        None,
        cached.count,
        cache_write=written.count,
    )
    return base.reply(body, [choice], counts)


def fold(stream: Stream) -> tuple[Any, End]:
    """A stream ends with `messageStop`, and then `metadata` with the usage."""
    body: dict[str, Any] = {}
    pieces: dict[int, list[Node]] = defaultdict(list)
    for event in stream.events:
        body.update((event["messageStop"] or event["metadata"]).mapping)
        if block := event["contentBlockStart"] or event["contentBlockDelta"]:
            pieces[block["contentBlockIndex"].count or 0].append(block["start"] or block["delta"])
    body["output"] = {"message": {"content": [_fold_block(pieces[index]) for index in sorted(pieces)]}}
    seen = {name for event in stream.events for name in event.mapping}
    return body, End.MISSING if "messageStop" not in seen else End.PROPER if "metadata" in seen else End.IRREGULAR


def _fold_block(pieces: list[Node]) -> dict[str, Any]:
    call = base.joined([piece["toolUse"] for piece in pieces], ("name", "input"))
    return {
        **base.joined(pieces, ("text",)),
        "toolUse": call["name"] and {**call, "input": call["input"] or None},
        "reasoningContent": {"reasoningText": base.joined([piece["reasoningContent"] for piece in pieces], ("text",))},
        "image": {"source": {"bytes": [data for piece in pieces if (data := piece["image"]["source"]["bytes"].text)]}},
    }


CONVERSE = Api(
    name="bedrock",
    path=f"{MODEL}/converse(?P<stream>-stream)?",
    read=read,
    fold=fold,
    expects_json=lambda body: body["outputConfig"]["textFormat"]["type"].text == "json_schema",
    reply_headers=REPLY_HEADERS,
    volatile_parameters=base.SIGNING_PARAMETERS,
    error=base.plain_error,
)
COUNT = replace(
    scoring.COUNT,
    name="bedrock-tokens",
    path=f"{MODEL}/count-tokens",
    volatile_parameters=base.SIGNING_PARAMETERS,
    error=base.plain_error,
)
