"""Reads what a cache, an archive or a file of JSON offers to an import."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import IO, Any, NamedTuple

from cacheapp import providers
from cacheapp.audit import inspection, run_records
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import DANGER, KINDS, NOTE
from cacheapp.audit.inspection import Inspection
from cacheapp.core import jsontext, keys, secrets, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import BYTES_LIMIT, MAX_ARCHIVE_BYTES, MAX_BYTES
from cacheapp.formats import harnessr, layout
from cacheapp.formats.records import Record
from cacheapp.runs.log import log_of
from cacheapp.runs.record import RunRecord
from cacheapp.stores import discovery, locations
from cacheapp.stores.base import Store
from cacheapp.stores.opener import is_archive, open_source, open_store
from cacheapp.stores.reader import Reader
from cacheapp.system import files

# Escaped, an entry's text takes more room.
_LONGEST_ITEM = 2 * MAX_BYTES
_JSON_NAMES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")


class Skip(NamedTuple):
    """`where` is a path in the source cache, or a line of the file. `reason` is a finding's code or `conflict`."""

    where: str
    reason: str
    message: str


class _Foreign(Exception):
    """A line that is well formed, and of which an entry would keep only a part."""


class EntryOffer(NamedTuple):
    where: str
    found: Inspection


Offer = EntryOffer | Skip | RunRecord
"""An entry and where it is in the source, or why none can be had from there, or the record of a run."""


@contextmanager
def read_source(location: str, name: str) -> Iterator[Iterator[Offer]]:
    """Read the entries that a cache, an archive or a file of JSON offers."""
    if locations.is_server(location):
        yield from_cache(open_store(location, "look_up"))
        return
    place = locations.resolve(location)
    if os.path.isfile(place) and not (is_archive(place) or discovery.at(discovery.whole_of(place))):
        yield from_json(place, name)
        return
    with open_source(location, name) as source:
        refused = (Skip(secrets.mask(one.path), one.code, one.message) for one in source.refused)
        packed = _json_files(source.top) if os.path.isfile(place) and not source.caches else []
        named = ((path, secrets.mask(os.path.relpath(path, source.top))) for path in packed)
        inside = chain.from_iterable(from_json(path, f"{each} in {name}", f"{each}, ") for path, each in named)
        yield chain(refused, inside if packed else from_cache(source.only_cache()))


def from_cache(cache: Store) -> Iterator[Offer]:
    """Every entry of a cache, inspected, and then the records of its runs."""
    require_native(cache)
    cache.describe() if cache.rest else cache.require_present()
    frozen, reader = FrozenList(cache), cache.reader()
    yield from (Skip(path, *problem) for path, problem in reader.problems.items())
    yield from inspected(reader, reader.all_keys(), frozen)
    yield from run_offers(cache)


def require_native(cache: Store) -> None:
    if not cache.format.is_native:
        raise BadInput(f"A {cache.format.title} cache cannot be imported: no look-up here would ask for its keys.")


def inspected(reader: Reader, sorted_keys: Iterable[str], frozen: FrozenList) -> Iterator[EntryOffer]:
    """Inspect entries. One that differs from a usable list has drifted."""
    shard, listed = "", dict[str, str]()
    for found in inspection.inspect_all(reader.pending(sorted_keys)):
        if shard != found.key[:2]:
            listed = frozen.take(shard := found.key[:2])
        if frozen.usable and listed.get(found.key) != found.record.sha256:
            found.problems.append(("drift", "It was added or changed after the cache was frozen or checked."))
        yield EntryOffer(found.record.path, found)


def run_offers(cache: Store, target: Store | None = None, only: RunRecord | None = None) -> Iterator[Offer]:
    """The records of a cache's runs, or `only` that one, less those that `target` has whole."""
    log, target_log = log_of(cache), target and log_of(target)
    known = {each.id: each for each in target_log.headers()} if target_log else {}
    headers = [only.header] if only else log.headers() if log else []
    new = [each for each in headers if each.source != "recording" and not each.is_within(known.get(each.id))]
    found = run_records.check(cache.medium) if cache.medium and new else ()
    flawed = {each.path.rpartition("/")[2].partition(".")[0]: each for each in found if each.path}
    if log and not only and (gap := log.why_incomplete()):
        yield Skip(layout.RUNS, "too-large", gap)
    for header in new:
        if (finding := flawed.get(header.id)) and finding.severity != NOTE:
            yield Skip(finding.place, finding.code, finding.message)
        elif log:
            yield only or log.read(header)


def from_json(path: str, name: str, prefix: str = "") -> Iterator[Offer]:
    """JSON Lines, or a JSON array of entries. Either may be gzipped."""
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
                    yield _offer(prefix + where, text)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{name} cannot be unpacked: {error}") from None


def _json_files(folder: str) -> list[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = sorted(path for path in paths if path.lower().endswith(_JSON_NAMES))
    # Beside JSON Lines, a plain JSON file is more likely a manifest than a list of entries.
    return [path for path in found if not path.lower().endswith((".json", ".json.gz"))] or found


def _lines(file: IO[str], name: str) -> Iterator[tuple[str, str]]:
    seen = False
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_ITEM), ""), 1):
        if len(line) >= _LONGEST_ITEM:
            raise BadInput(f"Line {number} of {name} is an entry larger than {BYTES_LIMIT}.", "too-large")
        line = line.lstrip("\ufeff").strip()
        if line and not seen and not line.startswith("{"):
            raise BadInput(f"{name} is not JSON Lines, a zip or a tar: line {number} is not a JSON object.")
        seen |= bool(line)
        yield f"line {number}", line


def _items(file: IO[str], name: str) -> Iterator[tuple[str, str]]:
    try:
        for number, text in enumerate(jsontext.array_items(file.read, _LONGEST_ITEM), 1):
            yield f"item {number}", text
    except BadInput as error:
        raise BadInput(f"{name} is {error}.", error.code) from None


def _offer(where: str, text: str) -> Offer:
    try:
        return EntryOffer(where, _inspect(_parsed(text)))
    except _Foreign as error:
        return Skip(where, "other-tool", str(error))
    except (BadInput, Unusable) as error:
        return Skip(where, "invalid", secrets.mask(str(error)))


def _parsed(text: str) -> Any:
    try:
        text.encode()
        return jsontext.parse(text, max_bytes=_LONGEST_ITEM)
    except UnicodeEncodeError:
        raise BadInput("The line is not UTF-8. Save the file as UTF-8.") from None
    except BadInput as error:
        raise BadInput(f"The line is {error}.") from None


def _inspect(body: Any) -> Inspection:
    if not isinstance(body, dict) or "key" not in body:
        raise BadInput("The line is not an object with a `key`.")
    if not body.get("raw") and any(map(body.get, ("tool_calls", "further_choices", "embeddings"))):
        raise _Foreign("It has another tool's tool calls, choices or embeddings, which harnessr cannot hold.")
    entry = wire.from_json(keys.any_key(body["key"]), body)
    if body.get("text") is None:
        entry = replace(entry, reply=providers.with_raw(entry.reply))
    data = harnessr.encode(entry)
    found = inspection.inspect(
        Record(harnessr.FORMAT.name, entry.key, layout.relative_path(entry.key), 0, len(data), data)
    )
    told = (each.text for each in Node(body)["findings"] if each.text in KINDS and KINDS[each.text].severity == DANGER)
    found.problems.extend((code, "So the export found it in the cache that it came from.") for code in told)
    return found
