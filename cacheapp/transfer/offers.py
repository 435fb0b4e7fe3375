"""Reads what a cache, an archive or a file of JSON offers to an import."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cacheapp.audit import inspection, run_records
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import DANGER, KINDS, NOTE
from cacheapp.audit.inspection import Inspection
from cacheapp.core import secrets
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.runs.log import log_of
from cacheapp.runs.record import RunRecord
from cacheapp.stores import entry_lines
from cacheapp.stores.base import Store
from cacheapp.stores.reader import Reader
from cacheapp.stores.versions import HeldReply
from cacheapp.transfer.selected import Selected

_JSON_NAMES = (*entry_lines.LINES_NAMES, ".json", ".json.gz")
_DRIFT = "drift", "It was added or changed after the cache was frozen or checked."


class Skip(NamedTuple):
    """`where` is a path in the source cache, or a line of the file. `reason` is a finding's code or `conflict`."""

    where: str
    reason: str
    message: str


class EntryOffer(NamedTuple):
    where: str
    found: Inspection


class RunOffer(NamedTuple):
    """A run's record, and the cache that has its replies."""

    record: RunRecord
    source: Store
    frozen: FrozenList


Offer = EntryOffer | Skip | RunOffer
"""An entry and where it is in the source, or why none can be had from there, or a run."""


def require_native(cache: Store) -> None:
    if not cache.format.is_native:
        raise BadInput(f"A {cache.format.title} cache cannot be imported: no look-up here would ask for its keys.")


def inspected(reader: Reader, sorted_keys: Iterable[str], frozen: FrozenList) -> Iterator[EntryOffer]:
    """Inspect entries. One that differs from a usable list has drifted."""
    shard, listed = "", dict[str, str]()
    for found in inspection.inspect_all(reader.pending(sorted_keys)):
        if shard != found.key[:2]:
            listed = frozen.take(shard := found.key[:2])
        if frozen.usable and listed.get(found.key) != found.stored.sha256:
            found.problems.append(_DRIFT)
        yield EntryOffer(found.stored.path, found)


def reply_offer(held: HeldReply, frozen: FrozenList) -> EntryOffer:
    """Inspect one reply of a run, which may be an earlier version."""
    record, found = held.stored, inspection.inspect(held.stored)
    if (
        frozen.usable
        and frozen.run_files
        and not held.is_current
        and frozen.run_files.get(record.path) != record.sha256
    ):
        found.problems.append(_DRIFT)
    return EntryOffer(record.path, found)


def run_offers(
    cache: Store, frozen: FrozenList, target: Store | None = None, what: Selected | None = None
) -> Iterator[Offer]:
    """A cache's runs, less those that `target` has whole. If `what` is a run, only that one."""
    log, only = log_of(cache), what.run.record if what and what.run else None
    known = {each.id: each for each in log_of(target).headers()} if target and not only else {}
    new = [only.header] if only else [each for each in log.headers() if not each.is_fully_copied_to(known.get(each.id))]
    found = list(run_records.check(cache.medium)) if cache.medium and new else []
    found += frozen.compare_runs(cache.run_checksums()) if frozen.run_files and new else ()
    flawed = {
        each.path.rpartition("/")[2].partition(".")[0]: each for each in found if each.path and each.severity != NOTE
    }
    if not only and (gap := log.why_incomplete()):
        yield Skip(layout.RUNS, "too-large", gap)
    for header in new:
        if finding := flawed.get(header.id):
            yield Skip(finding.place, finding.code, finding.message)
        else:
            yield RunOffer(only or log.read(header), cache, frozen)
    yield from (RunOffer(record, cache, frozen) for record in (what.recordings if what and not only else ()))


def from_json(path: str, name: str, prefix: str = "") -> Iterator[Offer]:
    return (_offer(prefix + where, text) for where, text in entry_lines.items(path, name))


def json_files(folder: str) -> list[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = sorted(path for path in paths if path.lower().endswith(_JSON_NAMES))
    # Beside JSON Lines, a plain JSON file is more likely a manifest than a list of entries.
    return [path for path in found if not path.lower().endswith((".json", ".json.gz"))] or found


def _offer(where: str, text: str) -> Offer:
    try:
        entry, fields = entry_lines.parse(text)
        data = harnessr.encode(entry)
    except (BadInput, Unusable) as error:
        return Skip(where, "other-tool" if error.code == "other-tool" else "invalid", secrets.mask(str(error)))
    found = inspection.inspect(
        EntryBytes(harnessr.FORMAT.name, entry.key, layout.relative_path(entry.key), 0, len(data), data)
    )
    codes = (each.text for each in fields["findings"])
    dangers = (code for code in codes if code in KINDS and KINDS[code].severity == DANGER)
    found.problems.extend((code, "So the export found it in the cache that it came from.") for code in dangers)
    return EntryOffer(where, found)
