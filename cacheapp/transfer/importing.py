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
from cacheapp.audit import inspection, run_records
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import DANGER, KINDS, NOTE
from cacheapp.audit.inspection import Inspection
from cacheapp.core import jsontext, keys, secrets, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MIB
from cacheapp.core.progress import Progress, is_cancelled, no_progress
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.formats import harnessr, layout
from cacheapp.formats.records import Record
from cacheapp.runs.log import copy_record
from cacheapp.runs.record import RunRecord
from cacheapp.stores import discovery, locations
from cacheapp.stores.base import Store
from cacheapp.stores.opener import is_archive, open_source
from cacheapp.transfer import compare
from cacheapp.transfer.selected import Selected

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
    runs: int = 0
    without_prompt: int = 0
    """How many of the copied entries left their prompt behind."""

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {why}" for why, count in Counter(skip.reason for skip in self.skipped).items())
        counts = f"{self.already_there:,} already there, {len(self.skipped):,} skipped"
        runs = f" The records of {counted(self.runs, 'run')} came along." * bool(self.runs)
        prompts = f" The prompts of {self.without_prompt:,} were left out, as the cache keeps none." * bool(
            self.without_prompt
        )
        return f"Imported {counted(self.copied)}; {counts}{f' ({reasons})' if reasons else ''}.{runs}{prompts}"

    def first_skips(self, most: int = 10) -> list[str]:
        shown = [f"{skip.where}: {skip.reason}." for skip in self.skipped[:most]]
        return shown + ["`cacheapp import` lists the rest."] * (len(self.skipped) > most)


class _Foreign(Exception):
    """A line that is well formed, and of which an entry would keep only a part."""


_EntryOffer = tuple[str, Inspection] | Skip
Offer = _EntryOffer | RunRecord
"""An entry and where it is in the source, or why none can be had from there, or the record of a run."""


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
    if cache.medium:
        flawed = {
            each.path.rpartition("/")[2].partition(".")[0]: each
            for each in run_records.check(cache.medium)
            if each.path
        }
        for record in Selected.of_cache(cache).records:
            finding = flawed.get(record.header.id)
            yield Skip(finding.place, finding.code, finding.message) if finding and finding.severity != NOTE else record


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


def import_entries(
    offers: Iterable[Offer], store: Store, source: str, progress: Progress = no_progress, *, prompts: bool = True
) -> Imported:
    """Copy the sound entries into a store. One that is already there is left as it is, so this can be run again."""
    store.require_changeable("write")
    result, done, rest = Imported(), 0, iter(offers)
    if (first := next(rest, None)) is None:
        raise BadInput(f"{source} holds no entries.", "no-entries")

    def entries() -> Iterator[_EntryOffer]:
        for offer in chain([first], rest):
            if isinstance(offer, RunRecord):
                result.runs += copy_record(offer, store, requests=prompts)
            else:
                yield offer

    with ThreadPoolExecutor(_WRITERS) as writers:
        for batch in _batches(entries()):
            for offer, outcome in zip(
                batch, writers.map(lambda offer: _copy(offer, store, prompts), batch), strict=True
            ):
                if isinstance(outcome, Skip):
                    result.skipped.append(outcome)
                elif not isinstance(offer, Skip):
                    result.copied += outcome
                    result.already_there += not outcome
                    result.without_prompt += outcome and not prompts and _has_prompt(offer[1].entry)
            done += len(batch)
            if is_cancelled(progress, done, 0):
                break
    return result


def _has_prompt(entry: Entry | None) -> bool:
    return entry is not None and (entry.prompt is not None or entry.request is not None)


def _batches(offers: Iterator[_EntryOffer]) -> Iterator[list[_EntryOffer]]:
    """A repeated key starts a new batch, so that the earlier line wins whatever the threads do."""
    batch: list[_EntryOffer] = []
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


def _copy(offer: _EntryOffer, store: Store, prompts: bool) -> bool | Skip:
    if isinstance(offer, Skip):
        return offer
    where, found = offer
    for code, message in sorted(found.problems, key=lambda problem: list(KINDS).index(problem[0])):
        if KINDS[code].severity != NOTE:
            return Skip(where, code, secrets.mask(message))
    assert found.entry is not None, "an unusable file always has a finding"
    assert found.record.data is not None
    entry = Selected(prompts=prompts).as_sent(found.entry)
    try:
        written = store.put_file(entry, found.record.data if entry is found.entry else harnessr.encode(entry))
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
    found = inspection.inspect(
        Record(harnessr.FORMAT.name, entry.key, layout.relative_path(entry.key), 0, len(data), data)
    )
    told = (each.text for each in Node(body)["findings"] if each.text in KINDS and KINDS[each.text].severity == DANGER)
    found.problems.extend((code, "So the export found it in the cache that it came from.") for code in told)
    return found
