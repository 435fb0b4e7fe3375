"""Many entry files in one HTTP body. Each is a line of JSON with its `key` and `size`, and then that many bytes.

A file that could not be read has the size 0, and a `problem` that says why.
"""

import json
from collections.abc import Iterator

from cacheapp.core import jsontext, keys
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BATCH
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes

CONTENT_TYPE = "application/octet-stream"
_LONGEST_LINE = 4096


def pack(key: str, data: bytes | None, problem: str | None = None) -> bytes:
    head = {"key": key, "size": len(data or b"")} | ({"problem": problem[:500]} if problem else {})
    return json.dumps(head).encode() + b"\n" + (data or b"")


def unpack(body: bytes) -> Iterator[EntryBytes]:
    """Raises `BadInput` at the first thing that is not as described above."""
    start = 0
    for _ in range(MAX_BATCH):
        if start == len(body):
            return
        end = body.find(b"\n", start, start + _LONGEST_LINE) + 1
        try:
            head = Node(jsontext.parse(body[start:end]))
        except BadInput:
            raise BadInput(f"The bundle has no line of JSON at byte {start:,}.") from None
        key, size = keys.any_key(head["key"].text), head["size"].count
        if size is None or end + size > len(body):
            raise BadInput(f"The bundle ends inside the file of {key}.")
        start, problem = end + size, ("uninspectable", head["problem"].text) if head["problem"] else None
        data = None if problem else body[end:start]
        yield EntryBytes(harnessr.FORMAT.name, key, layout.relative_path(key), 0, size, data, problem)
    if start < len(body):
        raise BadInput(f"The bundle holds more than the limit of {MAX_BATCH:,} files.", "too-large")
