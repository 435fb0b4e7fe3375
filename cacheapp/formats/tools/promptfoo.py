"""promptfoo: one JSON file of keys and records, each record holding the provider's body as JSON within JSON."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.formats import interface, pairs
from cacheapp.formats.interface import DecodedEntry, EntryBytes, Format
from cacheapp.providers import base, embeddings


def _decode(stored: EntryBytes) -> DecodedEntry:
    key, item, *_ = (*interface.parsed(stored.data), Node(None), Node(None))
    envelope = _unwrapped(item["value"])
    response = _unwrapped(envelope["value"])
    # Providers that do not go through promptfoo's `fetch` store the body alone.
    body = _unwrapped(response["data"]) if "status" in response.mapping and response["data"] else response
    reply = _own_reply(body) if body is response and _is_own(body) else interface.provider_reply(body)
    reply = replace(reply, status=response["status"].count)
    expires = item["expire"].value
    entry = interface.entry_of(
        stored,
        reply,
        created=(body["created"] or body["created_at"]).value,
        expires=expires // 1000 if isinstance(expires, int) else None,
    )
    return DecodedEntry(entry, [key.value, response.value, body.value], [response["headers"].value])


def _is_own(body: Node) -> bool:
    """Whether it is in promptfoo's own shape. The bodies of OpenAI's Responses and of Bedrock have `output` too."""
    if body["id"] or body["stopReason"]:
        return "tokenUsage" in body.mapping
    return any(name in body.mapping for name in ("output", "tokenUsage", "embedding"))


def _own_reply(body: Node) -> Reply:
    """What a script, or a provider with an SDK of its own, returned. Its output may be any JSON."""
    output, tokens = body["output"], body["tokenUsage"]
    finish = base.ERROR if body["error"] else base.FILTERED if body["isRefusal"] else body["finishReason"].text
    return Reply(
        output.text
        if isinstance(output.value, str | None)
        else Node(json.dumps(output.value, ensure_ascii=False)).text,
        finish_reason=finish or None,
        usage=base.reported(
            tokens["prompt"].count, tokens["completion"].count, tokens["completionDetails"]["reasoning"].count
        ),
        parts=embeddings.parts([body["embedding"]]),
    )


def _unwrapped(node: Node) -> Node:
    return interface.parsed(node.value) if isinstance(node.value, str) else node


def _usual_places() -> Iterator[str]:
    yield os.path.join(os.environ.get("PROMPTFOO_CACHE_PATH") or "~/.promptfoo/cache", "cache.json")


FORMAT = Format(
    "promptfoo",
    "promptfoo",
    pairs.is_pairs_file,
    pairs.Pairs,
    _decode,
    _usual_places,
    editor=pairs.PairEditor(),
    is_one_file=True,
)
