"""Copies the sound entries of another cache, or of a JSON Lines export, into a cache."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

from cacheapp import providers
from cacheapp.audit import inspection
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import KINDS, NOTE
from cacheapp.audit.inspection import Inspection
from cacheapp.core import jsontext, keys, secrets, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MIB
from cacheapp.core.progress import Progress, is_cancelled, no_progress
from cacheapp.core.wording import counted
from cacheapp.formats import harnessr, layout
from cacheapp.formats.records import Record
from cacheapp.stores import discovery, locations
from cacheapp.stores.base import Store
from cacheapp.stores.opener import is_archive, open_source
from cacheapp.transfer import compare

# Each write waits for the disk, and the waits overlap.
_WRITERS = 8
_BATCH_ENTRIES, _BATCH_BYTES = 256, 16 * MIB


@dataclass(frozen=True, slots=True)
class Skip:
    """`where` is a path in the source cache, or a line of the file. `reason` is a finding's code or `conflict`."""

    where: str
    reason: str
    message: str


@dataclass(slots=True)
class Imported:
    copied: int = 0
    already_there: int = 0
    skipped: list[Skip] = field(default_factory=list)

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {why}" for why, count in Counter(skip.reason for skip in self.skipped).items())
        counts = f"{self.already_there:,} already there, {len(self.skipped):,} skipped"
        return f"Imported {counted(self.copied)}; {counts}{f' ({reasons})' if reasons else ''}."


class _Foreign(Exception):
    """A line that is well formed, and of which an entry would keep only a part."""


Offer = tuple[str, Inspection] | Skip
"""An entry and where it is in the source, or why none can be had from there."""


@contextmanager
def read_source(location: str, name: str) -> Iterator[Iterator[Offer]]:
    """Read the entries that a cache, an archive or a JSON Lines file offers."""
    place = "" if locations.is_server(location) else locations.resolve(location)
    if os.path.isfile(place) and not (is_archive(place) or discovery.at(discovery.whole_of(place))):
        yield from_json_lines(place, name)
        return
    with open_source(location, name) as source:
        refused = (Skip(secrets.mask(one.path), one.code, one.message) for one in source.refused)
        yield chain(refused, from_cache(source.only_cache()))


def from_cache(cache: Store) -> Iterator[Offer]:
    """Inspect each entry of a cache. In a frozen one, an entry that differs from the list has drifted."""
    if not cache.format.is_native:
        raise BadInput(f"A {cache.format.title} cache cannot be imported: no look-up here would ask for its keys.")
    frozen, reader = FrozenList(cache), cache.reader()
    yield from (Skip(path, *problem) for path, problem in reader.problems.items())
    for shard in reader.shards():
        listed = frozen.take(shard)
        for found in inspection.inspect_all(reader.pending(reader.keys(shard))):
            if frozen.usable and listed.get(found.key) != found.record.sha256:
                found.problems.append(("drift", "It was added or changed after the cache was frozen."))
            yield found.record.path, found


def from_json_lines(path: str, name: str) -> Iterator[Offer]:
    with open(path, "rb") as binary:
        encoding = json.detect_encoding(binary.peek(4)[:4])
        file = io.TextIOWrapper(binary, encoding, errors="surrogateescape" if "8" in encoding else "replace")
        seen = False
        for number, line in enumerate(iter(lambda: file.readline(6 * MAX_BYTES), ""), 1):
            if len(line) >= 6 * MAX_BYTES:
                raise BadInput(f"Line {number} of {name} is an entry larger than {BYTES_LIMIT}.", "too-large")
            line = line.lstrip("\ufeff").strip()
            if not line:
                continue
            if not seen and not line.startswith("{"):
                raise BadInput(f"{name} is not JSON Lines, a zip or a tar: line {number} is not a JSON object.")
            seen = True
            try:
                yield f"line {number}", _read_line(line)
            except _Foreign as error:
                yield Skip(f"line {number}", "other-tool", str(error))
            except (BadInput, Unusable) as error:
                yield Skip(f"line {number}", "invalid", secrets.mask(str(error)))


def import_entries(offers: Iterable[Offer], store: Store, progress: Progress = no_progress) -> Imported:
    """Copy the sound entries into a store. One that is already there is left as it is, so this can be run again."""
    store.require_changeable("write")
    result, done = Imported(), 0
    with ThreadPoolExecutor(_WRITERS) as writers:
        for batch in _batches(iter(offers)):
            for outcome in writers.map(lambda offer: _copy(offer, store), batch):
                if isinstance(outcome, Skip):
                    result.skipped.append(outcome)
                else:
                    result.copied += outcome
                    result.already_there += not outcome
            done += len(batch)
            if is_cancelled(progress, done, 0):
                break
    return result


def _batches(offers: Iterator[Offer]) -> Iterator[list[Offer]]:
    """A repeated key starts a new batch, so that the earlier line wins whatever the threads do."""
    batch: list[Offer] = []
    seen: set[str] = set()
    size = 0
    for offer in offers:
        found = None if isinstance(offer, Skip) else offer[1]
        if len(batch) >= _BATCH_ENTRIES or size > _BATCH_BYTES or (found and found.key in seen):
            yield batch
            batch, seen, size = [], set(), 0
        batch.append(offer)
        if found and found.entry:
            seen.add(found.key)
            size += found.record.size + len(found.entry.reply.text)
    yield batch


def _copy(offer: Offer, store: Store) -> bool | Skip:
    if isinstance(offer, Skip):
        return offer
    where, found = offer
    for code, message in sorted(found.problems, key=lambda problem: list(KINDS).index(problem[0])):
        if KINDS[code].severity != NOTE:
            return Skip(where, code, secrets.mask(message))
    assert found.entry is not None, "an unusable file always has a finding"
    assert found.record.data is not None
    try:
        written = store.put_file(found.entry, found.record.data)
    except BadInput as error:
        # A server takes no legacy key.
        return Skip(where, error.code, str(error))
    if not written.stored and compare.spelled_out(written.entry) != compare.spelled_out(found.entry):
        return Skip(where, "conflict", "The cache has a different reply under this key, and keeps it.")
    return written.stored


def _read_line(line: str) -> Inspection:
    try:
        line.encode()
        body = jsontext.parse(line, max_bytes=6 * MAX_BYTES)
    except UnicodeEncodeError:
        raise BadInput("The line is not UTF-8. Save the file as UTF-8.") from None
    except BadInput as error:
        raise BadInput(f"The line is {error}.") from None
    if not isinstance(body, dict) or "key" not in body:
        raise BadInput("The line is not an object with a `key`.")
    if not body.get("raw") and any(map(body.get, ("tool_calls", "further_choices", "embeddings"))):
        raise _Foreign("It has another tool's tool calls, choices or embeddings, which harnessr cannot hold.")
    entry = wire.from_json(keys.any_key(body["key"]), body)
    if body.get("text") is None:
        entry = replace(entry, reply=providers.with_raw(entry.reply))
    data = harnessr.encode(entry)
    return inspection.inspect(
        Record(harnessr.FORMAT.name, entry.key, layout.relative_path(entry.key), 0, len(data), data)
    )
