"""Copies and deletes runs, together with the earlier versions that their records name."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby

from cacheapp import providers
from cacheapp.core.errors import BadInput, Pinned
from cacheapp.core.keys import is_key
from cacheapp.core.limits import MAX_BATCH, MIB
from cacheapp.core.secrets import Blanker
from cacheapp.formats import harnessr
from cacheapp.providers.credentials import blanked_request
from cacheapp.runs import pins
from cacheapp.runs.explanation import NEW, without_quotes
from cacheapp.runs.log import log_of
from cacheapp.runs.log.on_medium import UNREADABLE, FileRunLog, parse_call
from cacheapp.runs.record import RunCall, RunHeader, RunRecord
from cacheapp.runs.replies import current_replies, lacking_replies, reply_of, with_hashes
from cacheapp.stores.base import Store
from cacheapp.stores.versions import HeldReply, VersionFile, Versions, path_of
from cacheapp.stores.writes import EntryCopy
from cacheapp.system import os_errors

_BATCH_BYTES = 8 * MIB


def copy_record(record: RunRecord, target: Store, *, requests: bool, copy_replies: Callable[[], object]) -> bool:
    """Add to a cache what it lacks of a run's record. Returns whether that was anything.

    The replies go after the calls, which keep them from being dropped, and before the end, which says all is there.
    """
    log, header = log_of(target), record.header
    held = log.get(header.id)
    if header.is_fully_copied_to(held):
        copy_replies()
        return False
    known = {call.identity: call.reply for call in log.read(held, requests=False).calls} if held else {}
    new = _copies([call for call in record.calls if known.get(call.identity, "") != call.reply], target, requests)
    if is_news := bool(new or header.ended or not held):
        log.save_header(replace(header.for_elsewhere(), ended=None))
        log.append(header.id, new)
    copy_replies()
    if header.ended:
        log.finish(replace(record, header=header.for_elsewhere()))
    return is_news


def replies_to_copy(record: RunRecord, source: Store, target: Store) -> Iterable[HeldReply]:
    """The replies of a run that the source has, and the target lacks."""
    calls = {call.ref: call for call in with_hashes(source, record) if call.reply}
    return filter(None, (reply_of(source, calls[ref]) for ref in sorted(lacking_replies(target, calls))))


def for_copy(record: RunRecord, source: Store, target: Store) -> RunRecord:
    """The record, with a hash for each call that had none and whose key may hold another reply in the target."""
    if record.header.source != "recording" and record.has_hashes:
        return record
    calls = [call for call in with_hashes(source, record) if call.reply]
    found = () if record.header.source == "recording" else current_replies(target, {call.ref for call in calls})
    return record.with_calls(call for call in calls if call.ref not in found)


def share_run(record: RunRecord, local: Store, team: Store, *, requests: bool) -> None:
    """Give a team's cache the end of a run, and as versions the replies that only the local cache had."""

    def copy_replies() -> None:
        batch: dict[str, EntryCopy] = {}
        size = 0
        for held in (each for each in replies_to_copy(record, local, team) if not providers.secret_in(each.entry)):
            entry = held.entry if requests and team.keeps_prompts() else held.entry.without_prompt()
            if entry.key in batch or len(batch) >= MAX_BATCH or size > _BATCH_BYTES:
                team.put_files(list(batch.values()), keep_removed=True, as_versions=True)
                batch, size = {}, 0
            batch[entry.key], size = (entry, harnessr.encode(entry)), size + entry.length
        if batch:
            team.put_files(list(batch.values()), keep_removed=True, as_versions=True)

    team.refuse_if_frozen()
    requests = requests and team.keeps_prompts()
    # What the local cache could not explain, the team's may.
    explained = _copies([call for call in record.calls if call.cause and call.cause["reason"] != NEW], team, requests)
    bare = replace(record, calls=[replace(call, cause=None) for call in record.calls])
    if explained and log_of(team).get(record.header.id):
        log_of(team).append(record.header.id, explained)
    copy_record(bare, team, requests=requests, copy_replies=copy_replies)


def pin_run(store: Store, record: RunRecord, *, requests: bool) -> bool:
    """Returns false if it was pinned already. A recording is first written into the cache, as any other run is."""
    header = record.require_whole().header
    if header.source == "recording" and not log_of(store).get(header.id):

        def copy_replies() -> None:
            for held in replies_to_copy(record, store, store):
                store.put_version(held.entry)

        copy_record(for_copy(record, store, store), store, requests=requests, copy_replies=copy_replies)
    return pins.add(store, pins.Pin(header.id, header.name))


def delete_run(store: Store, header: RunHeader) -> int:
    """Delete a run's record. Returns how many versions went with it, since no other run names them."""
    store.require_changeable("write")
    if any(pin.id == header.id for pin in pins.listed(store)):
        raise Pinned(f"The run {header.label} is pinned. Unpin it first.")
    if header.state == "running" and header.source != "proxy":
        raise BadInput(f"The run {header.label} is still going. Delete it when it has ended.", "changed")
    assert store.medium is not None
    if header.source == "recording" and not log_of(store).get(header.id):
        raise BadInput(f"The run {header.label} is an attached recording. Detach it on the cache's Audit page.")
    FileRunLog(store.medium).delete([header.id])
    return drop_unnamed_versions(store)


def keep_as_versions(store: Store, keys: Iterable[str]) -> None:
    """Keep entries that are about to give way to other replies, in case runs name them."""
    if store.medium:
        with os_errors.translated(f"write to {store.name}"):
            for record in store.reader().read_all(keys):
                Versions(store.medium).keep_for_runs(record)


def version_owners(store: Store) -> dict[VersionFile, set[str]]:
    """Each earlier version, with the ids of the runs that may need it."""
    if not store.medium:
        return {}
    with os_errors.translated(f"read {store.name}"):
        versions = list(Versions(store.medium).listed())
    log, owners = FileRunLog(store.medium), defaultdict[VersionFile, set[str]](set)
    by_key = {key: list(group) for key, group in groupby(versions, lambda version: version.key)}
    for run_id in log.files_by_run() if versions else ():
        lines = log.lines_by_key(run_id)
        for version in versions if UNREADABLE in lines.get("", ()) else ():
            owners[version].add(run_id)
        for key in lines.keys() & by_key.keys():
            # A stream is written down at its end marker, and again if more follows.
            calls = {call.identity: call for call in map(parse_call, lines[key]) if call and call.has_entry}.values()
            named = {path_of(call.ref) for call in calls}
            for version in by_key[key]:
                if version.path in named or not all(call.reply for call in calls):
                    owners[version].add(run_id)
    return {version: owners[version] for version in versions}


def drop_unnamed_versions(store: Store) -> int:
    """Delete the earlier versions that no record names. Returns how many went."""
    started, is_going = time.time(), bool(pins.running(store))
    spared_since = started - (pins.UNRECORDED_SECONDS if is_going else 0)
    owners = version_owners(store)
    unnamed = [each.path for each, runs in owners.items() if not runs and each.info.modified <= spared_since]
    if unnamed and store.medium:
        with os_errors.translated(f"tidy {store.name}"), store.medium.locked():
            store.refuse_if_frozen()
            Versions(store.medium).delete(unnamed)
    return len(unnamed)


def as_copy(call: RunCall, requests: bool) -> RunCall:
    """A call for another cache. Without `requests`, it has no text of a prompt."""
    if requests:
        return replace(call, request=blanked_request(call.request, Blanker())) if call.request else call
    return replace(without_quotes(call), request=None)


def _copies(calls: list[RunCall], target: Store, requests: bool) -> list[RunCall]:
    """A cause quotes the nearest request, which may be a private run's. So it may only if the target has that too."""
    quoted = {call.nearest for call in calls if requests and call.cause and call.cause.get("differences")}
    if keys := sorted(filter(is_key, quoted)):
        with target.reader() as reader:
            quoted -= reader.stamps_of(keys).keys()
    return [as_copy(without_quotes(call) if call.nearest in quoted else call, requests) for call in calls]
