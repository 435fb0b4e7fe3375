"""Finds the very replies that a run got, whatever lies under their keys now, or says why it cannot."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_BATCH
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.core.wording import counted
from cacheapp.runs.record import RunCall, RunRecord
from cacheapp.stores.base import Store
from cacheapp.stores.trash import Trash
from cacheapp.stores.versions import HeldReply, path_of
from cacheapp.system import os_errors

# A record's times are rounded.
_CLOCK_SECONDS = 0.001


class RunReplies(NamedTuple):
    """A record whose replies are all there."""

    record: RunRecord
    calls: list[RunCall]
    """Its answered calls, each with the hash of its reply."""
    current: set[ReplyRef]
    """The replies that are the cache's own entries. The rest are versions, or lie in its fallback."""


def reply_of(store: Store, call: RunCall) -> HeldReply | None:
    """The reply that a call got. None if it got none that was kept, or if the cache no longer has that."""
    if not (call.has_entry and call.key):
        return None
    if call.reply and not call.recorded:
        return store.find_reply(call.ref)
    held = list(store.replies_under(call.key))
    if call.recorded:
        # Where the cache has another reply, the recording holds the run's own. What was removed stays removed.
        same = next((each for each in held if each.entry.reply.text == call.recorded.text), None)
        return same or (HeldReply.of(Entry(call.key, call.recorded, call.time)) if held else None)
    older = (each for each in held if _existed(each.entry, call))
    return max(older, key=lambda each: each.entry.created or 0, default=None)


def current_replies(store: Store, refs: Collection[ReplyRef]) -> set[ReplyRef]:
    """Those of the replies that are the entries under their keys."""
    keys, found = sorted({ref.key for ref in refs}), set()
    with os_errors.translated(f"read {store.location}"), store.reader() as reader:
        for start in range(0, len(keys), MAX_BATCH):
            hashes = reader.hashes(list(reader.stamps_of(keys[start : start + MAX_BATCH])), replies=True)
            found |= {ReplyRef(key, each.reply or "") for key, each in hashes.items()}
    return found.intersection(refs)


def lacking_replies(store: Store, refs: Collection[ReplyRef]) -> set[ReplyRef]:
    """Those of the replies that a cache has neither as entries nor as versions."""
    rest = set(refs) - current_replies(store, refs)
    versions = store.version_paths(sorted({ref.key for ref in rest})) if rest else ()
    return {ref for ref in rest if path_of(ref) not in versions}


def with_hashes(store: Store, record: RunRecord) -> list[RunCall]:
    """A run's answered calls. One that had no hash gets that of its reply, if the cache still has it."""
    return [
        replace(call, reply=held.entry.reply_hash) if not call.reply and (held := reply_of(store, call)) else call
        for call in record.answered
    ]


def current_keys(store: Store, record: RunRecord) -> set[str]:
    """The keys whose entries are replies that a run got."""
    return {ref.key for ref in current_replies(store, {call.ref for call in with_hashes(store, record)})}


def require_all_current(store: Store, record: RunRecord) -> None:
    """Refuse to filter a run whose replies are not all entries, since a filter reads only those."""
    refs = {call.ref for call in with_hashes(store, record)}
    if others := len(refs - current_replies(store, refs)):
        raise BadInput(
            f"Of the replies of the run {record.header.label}, {others:,} are not the cache's entries, and a filter "
            "would miss them. Export the whole run, or its calls with --calls."
        )


def require_replies(store: Store, record: RunRecord) -> RunReplies:
    """Check that a cache has every reply of a run. Raises `BadInput`, with what became of those that it lacks."""
    calls = with_hashes(store, record.require_whole())
    current = current_replies(store, {call.ref for call in calls})
    elsewhere = {call.ref: call for call in calls if call.ref not in current}
    fates = Counter(_fate(store, call) for call in elsewhere.values() if not reply_of(store, call))
    if fates:
        told = " ".join(f"{counted(count, 'reply', 'replies')} {fate}" for fate, count in fates.most_common(5))
        raise BadInput(f"{store.name} lacks what the run {record.header.label} got: {told}", "changed")
    return RunReplies(record, calls, current)


def unanswered(record: RunRecord) -> dict[str, RunCall]:
    """By key, the calls that got no kept reply, and no retry of which got one."""
    answered = {call.asked_key: call.time for call in record.answered}
    failed = (call for call in record.calls if not (call.has_entry and call.key))
    return {call.asked_key or str(call.time): call for call in failed if answered.get(call.asked_key, 0) < call.time}


def replay_gaps(record: RunRecord) -> Iterator[str]:
    """Why a replay of this record will not, or may not, give the program what it got."""
    missing = unanswered(record)
    final = Counter(call.reason or "unmatched" for call in missing.values())
    if final:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in final.most_common())
        yield f"The run cannot be replayed in full: no reply was kept for {counted(final.total(), 'call')} ({reasons})."
    if retried := sum(bool(call.key) and not call.has_entry and call.asked_key not in missing for call in record.calls):
        yield (
            f"{counted(retried, 'call')} failed, and the same request was answered later. A replay leaves the failures "
            "out, so it differs if the program counted one as a result."
        )
    if reached := sorted({*record.header.reached} & {*record.header.hosts}):
        yield (
            f"The run may not replay: it sent {', '.join(reached)} requests whose answers are not kept, such as for a "
            "vector store or a job that had not ended."
        )
    if record.header.why_incomplete:
        yield f"The run {record.header.why_incomplete}, so a replay that gets further asks for more than it got."


def _existed(entry: Entry, call: RunCall) -> bool:
    return (entry.created or 0) <= call.ended + _CLOCK_SECONDS


def _fate(store: Store, call: RunCall) -> str:
    """Completes "2 replies ..." for a reply that a cache lacks."""
    is_taken = next(store.replies_under(call.key), None)
    for batch in Trash(store.medium).batches() if store.medium else ():
        held = HeldReply.read(batch.reader().find(call.key))
        if held and (held.entry.reply_hash == call.reply if call.reply else _existed(held.entry, call)):
            restore = f"cacheapp restore {store.name} --batch {batch.name}"
            if not call.reply and is_taken:
                return f"replaced since. To undo that: {restore} --replace"
            return f"moved to the trash. To undo that: {restore}"
    if not store.medium:
        return "removed there, or never pushed. Restore from its trash, or push the run from a cache that has it."
    if is_taken and is_taken.is_current:
        return "gone for good, with another reply in its place. Pull the run from a cache that has it."
    return (
        "deleted for good, as by a size limit or a purge, or never copied here. Pull the run from a cache that has it."
    )
