"""promptfoo: one JSON file of keys and records, each record holding the provider's body as JSON within JSON."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cacheapp.core.errors import Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import BYTES_LIMIT, MAX_ARCHIVE_FILES, MAX_BYTES, MAX_JSON_DEPTH, MIB
from cacheapp.formats import records
from cacheapp.formats.records import Format, Problem, Reading, Record, Slot
from cacheapp.system import files

_MAX_FILE = 512 * MIB
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_OPENING = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*("lastExpire"\s*:|"cache"\s*:\s*\[)').match
_TOKEN = re.compile(_STRING + rb"|[\[\]{},]", re.DOTALL)
_PAIR_KEY = re.compile(rb'\s*\[\s*"(?:keyv:fetch:v\d+:(?=[0-9a-f]{64}"))?((?:[^"\\]++|\\.)*+)"', re.DOTALL).match
_QUOTE, _COMMA = ord('"'), ord(",")


class _Pairs:
    """Finds where each pair lies without parsing the file, so that one can be read, or be bad, by itself."""

    def __init__(self, path: str) -> None:
        self.problems: dict[str, Problem] = {}
        self.unfinished = False
        self._path, self._name = path, os.path.basename(path)

    def mark(self) -> int:
        return files.stamp_of(self._path) or 0

    def slots(self) -> Iterator[Slot]:
        spans: list[tuple[int, int]] = []
        try:
            data = files.read(self._path, _MAX_FILE) or b""
            self.unfinished = not _find_pairs(data, spans)
        except Unusable as error:
            self.problems[self._name] = error.code, str(error)
            return
        if self.unfinished:
            self.problems[self._name] = "unreadable", "The file ends early: it is being written, or was cut off."
        # Of two pairs with one key, promptfoo uses the last.
        for start, end in reversed(spans):
            if pair := data[start:end].strip():
                key = match[1] if (match := _PAIR_KEY(pair)) else pair
                yield Slot(records.short_key(key), _stamp(start, data[start:end]), f"{start}-{end}")

    def load(self, slot: Slot) -> Record | None:
        start, end = map(int, slot.place.split("-"))
        record = Record("promptfoo", slot.key, self._name, slot.stamp, end - start, None, place=slot.place)
        if record.size > MAX_BYTES:
            return record._replace(problem=("too-large", f"It is larger than {BYTES_LIMIT}."))
        with suppress(FileNotFoundError, Unusable), files.opened(self._path) as file:
            file.seek(start)
            data = file.read(record.size)
            # promptfoo rewrites the file in place, so other bytes may be there by now.
            return record._replace(data=data) if _stamp(start, data) == slot.stamp else None
        return None

    def files(self) -> list[str]:
        return [self._name]

    def close(self) -> None:
        """Nothing is held open."""


def _stamp(start: int, pair: bytes) -> int:
    return records.stamp(start, len(pair), zlib.crc32(pair))


def _find_pairs(data: bytes, spans: list[tuple[int, int]]) -> bool:
    """Adds where each item of the top object's lists lies, and says whether that object was closed."""
    depth = start = 0
    for count, token in enumerate(_TOKEN.finditer(data)):
        mark = data[token.start()]
        if mark in b"[{":
            depth += 1
            if depth == 2:
                start = token.end() if mark == ord("[") else 0
        elif mark != _QUOTE:
            if depth == 2 and start:
                spans.append((start, token.start()))
                start = token.end()
            depth -= mark != _COMMA
            if depth <= 0:
                return True
        if depth > MAX_JSON_DEPTH or len(spans) > MAX_ARCHIVE_FILES or count > 16 * MAX_ARCHIVE_FILES:
            limits = f"{MAX_JSON_DEPTH} levels or {MAX_ARCHIVE_FILES:,} entries"
            raise Unusable(f"The file is past the limit of {limits}.", "too-large")
    return False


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
    "promptfoo", "promptfoo", lambda path: bool(_OPENING(files.head(path, 200))), _Pairs, _decode, _usual_places
)
