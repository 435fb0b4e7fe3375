"""promptfoo: one JSON file of keys and records, each record holding the provider's body as JSON within JSON."""

import os
from collections.abc import Iterator
from dataclasses import replace

from cacheapp.core.jsontext import Node
from cacheapp.formats import pairs, records
from cacheapp.formats.records import Format, Reading, Record


def _decode(record: Record) -> Reading:
    key, stored, *_ = (*records.parsed(record.data), Node(None), Node(None))
    envelope = _unwrapped(stored["value"])
    response = _unwrapped(envelope["value"])
    # Providers that do not go through promptfoo's `fetch` store the body alone.
    body = _unwrapped(response["data"]) if "status" in response.mapping and response["data"] else response
    reply = replace(records.provider_reply(body), status=response["status"].count)
    expires = stored["expire"].value
    entry = records.entry_of(
        record,
        reply,
        created=(body["created"] or body["created_at"]).value,
        expires=expires // 1000 if isinstance(expires, int) else None,
    )
    return Reading(entry, [key.value, response.value, body.value], [response["headers"].value])


def _unwrapped(node: Node) -> Node:
    return records.parsed(node.value) if isinstance(node.value, str) else node


def _usual_places() -> Iterator[str]:
    yield os.path.join(os.environ.get("PROMPTFOO_CACHE_PATH") or "~/.promptfoo/cache", "cache.json")


FORMAT = Format(
    "promptfoo",
    "promptfoo",
    pairs.is_pairs_file,
    pairs.Pairs,
    _decode,
    _usual_places,
    editor=pairs.Editor(),
    is_one_file=True,
)
