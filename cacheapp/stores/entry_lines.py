"""Reads entries from JSON Lines or a JSON array, as `export` writes them. Either may be gzipped."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from cacheapp import providers
from cacheapp.core import jsontext, keys, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import iso_time
from cacheapp.core.limits import BYTES_LIMIT, MAX_ARCHIVE_BYTES, MAX_BYTES
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr, layout
from cacheapp.system import files, os_errors

LINES_NAMES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
# Escaped, an entry's text takes more room.
_LONGEST_ITEM = 2 * MAX_BYTES


def is_json_lines(path: str) -> bool:
    return path.lower().endswith(LINES_NAMES) and os.path.isfile(path)


def items(path: str, name: str) -> Iterator[tuple[str, str]]:
    """Each line or item: where it is, and its text."""
    try:
        with gzip.open(path) if files.head(path, 2) == b"\x1f\x8b" else open(path, "rb") as binary:
            head = binary.peek(4096)
            encoding = json.detect_encoding(head[:4])
            file = io.TextIOWrapper(binary, encoding, errors="surrogateescape" if "8" in encoding else "replace")
            is_array = head.decode(encoding, "ignore").lstrip().startswith("[")
            for where, text in (_items if is_array else _lines)(file, name):
                if binary.tell() > MAX_ARCHIVE_BYTES and isinstance(binary, gzip.GzipFile):
                    raise BadInput(f"{name} unpacks to more than {MAX_ARCHIVE_BYTES >> 30} GiB.", "too-large")
                if text:
                    yield where, text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{name} cannot be unpacked: {error}") from None


def parse(text: str) -> tuple[Entry, Node]:
    """An item's entry, and all its fields. `findings` has what its export found wrong with the original."""
    body = _json_of(text)
    if not isinstance(body, dict) or "key" not in body:
        raise BadInput("The line is not an object with a `key`.")
    if "outcome" in body and "seconds" in body:
        raise BadInput("It is a row of `export --calls`, which holds no entries.")
    if not body.get("raw") and any(map(body.get, ("tool_calls", "further_choices", "embeddings"))):
        message = "It has another tool's tool calls, choices or embeddings, which harnessr cannot hold."
        raise BadInput(message, "other-tool")
    entry = wire.from_json(keys.any_key(body["key"]), body)
    if body.get("text") is None:
        entry = replace(entry, reply=providers.with_raw(entry.reply))
    return entry, Node(body)


def unpack(path: str, folder: str, name: str) -> None:
    """Write a file's entries into the empty `folder`, as a harnessr cache. Of two under one key, the first counts."""
    with os_errors.translated(f"read {name}"):
        os.makedirs(os.path.join(folder, layout.RUNS))
        run, calls = Node(None), list[dict[str, Any]]()
        for where, text in items(path, name):
            try:
                entry, fields = parse(text)
                data = harnessr.encode(entry)
            except (BadInput, Unusable) as error:
                raise BadInput(f"{name} cannot be read, at {where}: {error}") from None
            if findings := [each.text for each in fields["findings"]]:
                raise BadInput(f"{name} was exported with the finding {findings[0]:.40} at {where}, so it is refused.")
            if not os.path.exists(target := layout.entry_path(folder, entry.key)):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with open(target, "xb") as file:
                    file.write(data)
            run = fields["run"] or run
            calls += ({**call.mapping, "key": entry.key} for call in fields["run"]["calls"])
        if calls:
            _write_record(os.path.join(folder, layout.RUNS, "exported"), run, calls)


def _write_record(stem: str, run: Node, calls: list[dict[str, Any]]) -> None:
    """A record of what the lines say of their run, from which a rerun learns which reply each caller got."""
    counts = dict.fromkeys(("calls", "hits", "repeats", "borrowed"), len(calls))
    header = {**run.mapping, **counts, "source": "export", "started": iso_time(0), "ended": iso_time(1)}
    with open(f"{stem}.json", "x", encoding="utf-8") as file:
        json.dump(header, file)
    with open(f"{stem}.jsonl", "x", encoding="utf-8") as file:
        for number, call in enumerate(sorted(calls, key=lambda call: Node(call)["draw"].count or 0)):
            file.write(json.dumps({**call, "time": iso_time(number / 1e6), "outcome": "hit"}) + "\n")


def _lines(file: IO[str], name: str) -> Iterator[tuple[str, str]]:
    seen = False
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_ITEM), ""), 1):
        if len(line) >= _LONGEST_ITEM:
            raise BadInput(f"Line {number} of {name} is an entry larger than {BYTES_LIMIT}.", "too-large")
        line = line.lstrip("\ufeff").strip()
        if line and not seen and not line.startswith("{"):
            raise BadInput(f"{name} is not JSON Lines, a zip or a tar: line {number} is not a JSON object.")
        if line == "{" and not seen:
            raise BadInput(f"{name} holds one JSON object. Entries come as JSON Lines, or as a JSON array.")
        seen |= bool(line)
        yield f"line {number}", line


def _items(file: IO[str], name: str) -> Iterator[tuple[str, str]]:
    try:
        for number, text in enumerate(jsontext.array_items(file.read, _LONGEST_ITEM), 1):
            yield f"item {number}", text
    except BadInput as error:
        raise BadInput(f"{name} is {error}.", error.code) from None


def _json_of(text: str) -> Any:
    try:
        text.encode()
        return jsontext.parse(text, max_bytes=_LONGEST_ITEM)
    except UnicodeEncodeError:
        raise BadInput("The line is not UTF-8. Save the file as UTF-8.") from None
    except BadInput as error:
        raise BadInput(f"The line is {error}.") from None
