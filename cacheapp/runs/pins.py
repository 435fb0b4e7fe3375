"""Pins, and what no prune, sweep or mirror takes: the replies of pinned runs, and of those that are still going.

A pin is a file in the cache, so it holds for every machine that changes the cache.
"""

import json
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput, NotFound, Pinned, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.keyset import KeySet
from cacheapp.core.limits import MIB
from cacheapp.core.reply import ReplyRef
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.runs.log import log_of
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import HEARTBEAT_SECONDS, RunHeader, RunRecord
from cacheapp.runs.replies import current_replies, with_hashes
from cacheapp.stores.base import Store
from cacheapp.stores.removal import CHOSEN_BY_A_PERSON, Purge, Removal
from cacheapp.stores.retention import PruneCandidate
from cacheapp.stores.versions import Versions, path_of
from cacheapp.system import os_errors, processes

UNRECORDED_SECONDS = 3 * HEARTBEAT_SECONDS
"""A run that is still going may have got a reply this long ago, and not have written that down yet."""
_IDLE_SECONDS = 24 * 60 * 60
# A run on the proxy never ends, and would otherwise keep all that it was ever served.
_PROXY_SECONDS = 60 * 60


class Pin(NamedTuple):
    id: str
    name: str | None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.name else self.id


@dataclass(frozen=True, slots=True)
class Spared:
    """What a removal that goes by a rule leaves alone."""

    pinned: frozenset[str] = frozenset()
    live: frozenset[str] = frozenset()
    since: float | None = None
    """While a run is going, what was made or used after this time may be that run's too."""

    def __contains__(self, key: object) -> bool:
        return key in self.pinned or key in self.live

    def covers(self, entry: PruneCandidate) -> bool:
        return entry.key in self or (self.since is not None and entry.used >= self.since)


def listed(store: Store) -> list[Pin]:
    if store.rest:
        return [
            Pin(each["id"].text, each["name"].text or None) for each in Node(store.rest.ask("GET", "/limit"))["pinned"]
        ]
    if not store.medium:
        return []
    found = []
    with os_errors.translated(f"read the pins of {store.name}"):
        for run_id in sorted(each for each in store.medium.files(layout.PINS) if layout.is_record_file(f"{each}.json")):
            name = None
            with suppress(Unusable, BadInput):
                name = Node(jsontext.parse(store.medium.read(f"{layout.PINS}/{run_id}", MIB) or b""))["name"].text
            found.append(Pin(run_id, name or None))
    return found


def add(store: Store, pin: Pin) -> bool:
    """Returns false if the run was pinned already. A frozen cache takes a pin too: its digest does not cover those."""
    medium = store.require("write").medium
    assert medium is not None
    store.require_present()
    with (
        os_errors.translated(f"pin a run in {store.name}"),
        medium.locked(),
        medium.staged(f"{layout.PINS}/{pin.id}", [json.dumps({"name": pin.name}).encode(), b"\n"]) as staged,
    ):
        return staged.place()


def remove(store: Store, reference: str) -> None:
    """Unpin the run with this id, or every pinned run of this name."""
    chosen = [pin.id for pin in listed(store) if reference in pin]
    if not (chosen and store.require("write").medium):
        raise NotFound(f"No run with the id or name {reference!r:.80} is pinned.")
    assert store.medium is not None
    with os_errors.translated(f"unpin a run in {store.name}"):
        store.medium.delete(chosen, layout.PINS)


def running(store: Store) -> list[RunHeader]:
    return (
        [each for each in FileRunLog(store.medium).stored_headers() if each.state == "running"] if store.medium else []
    )


def may_go_on(header: RunHeader) -> bool:
    """A run with no heartbeat may only be suspended. It counts as live for a day, unless it is known to be killed."""
    is_killed = header.process is not None and processes.has_ended(header.process)
    return header.ended is None and not is_killed and time.time() - header.updated < _IDLE_SECONDS


def spared(store: Store) -> Spared:
    """Raises `BadInput` if a pinned run's record cannot be read, since nothing is then known to be safe to remove."""
    if not store.medium:
        return Spared()
    log, now = FileRunLog(store.medium), time.time()
    live = list(filter(may_go_on, log.stored_headers()))
    refs = {call.ref for pin in listed(store) for call in _record(store, pin).answered}
    with os_errors.translated(f"read {store.name}"):
        # A pinned reply that is kept as a version does not need its key spared.
        versions = {each.path for each in Versions(store.medium).listed()} if refs else ()
    in_use = (
        call.key
        for header in live
        for call in log.read(header, requests=False).answered
        if header.source != "proxy" or call.time > now - _PROXY_SECONDS
    )
    pinned = frozenset(ref.key for ref in refs if path_of(ref) not in versions)
    return Spared(pinned, frozenset(in_use), now - UNRECORDED_SECONDS if running(store) else None)


def warning(store: Store, keys: Collection[str] | None, *, purge: Purge | None) -> str | None:
    """Says so if removing these keys, or with None all, would take replies of pinned runs."""
    taken, labels, pinned = set[ReplyRef](), list[str](), listed(store)
    matched = set[str]()
    if pinned and purge and store.medium:
        reader = store.reader()
        matches = purge.with_secrets_of(store.format, reader.read_all(filter(reader.holds, keys or ()))).matches
        matched = {record.path for record in filter(matches, Versions(store.medium).read_all())}
    for pin in pinned:
        try:
            calls = with_hashes(store, _record(store, pin))
        except BadInput:
            return f"The record of the pinned run {pin.label} cannot be read, so this may take replies of that run."
        refs = {call.ref for call in calls if keys is None or call.key in keys}
        gone = current_replies(store, refs)
        if purge:
            versions = store.version_paths(sorted({ref.key for ref in refs}))
            gone |= {ref for ref in refs if path_of(ref) in versions}
            gone |= {call.ref for call in calls if path_of(call.ref) in matched}
        taken |= gone
        labels += [pin.label] * bool(gone)
    runs = f"run{'s' * (len(labels) > 1)} {', '.join(labels)}"
    return f"This takes {counted(len(taken), 'reply', 'replies')} of the pinned {runs}." if taken else None


def require_confirmed(store: Store, keys: Collection[str] | None, *, purge: Purge | None, pinned: bool) -> str | None:
    """Raise `Pinned` if there is a `warning` that `pinned` does not confirm. Otherwise returns it."""
    if (told := warning(store, keys, purge=purge)) and not pinned:
        error = Pinned(f"{told} An admin must confirm that, or unpin it first. Nothing was removed.")
        error.warning = told
        raise error
    return told


def remove_entries(store: Store, keys: Collection[str] | None, *, pinned: bool = False, **options: Any) -> Removal:
    """Remove entries, or with None all, with the options of the store's `remove` and `clear`.

    What a rule chose leaves out the spared. What a person chose raises `Pinned`, unless `pinned` confirms it.
    """
    if keys is not None and options.get("reason", "removed") not in CHOSEN_BY_A_PERSON:
        # A run may have begun, or been pinned, since the rule chose.
        kept = spared(store)
        left = KeySet(key for key in keys if key not in kept)
        # A purge also deletes the text that runs keep, which a rule that chose nothing must not do.
        return store.remove(left, **options) if left or not options.get("purge") else Removal(purged=True)
    if store.rest:
        options["pinned"] = pinned
    chosen = keys if keys is not None or options.get("purge") else options.get("only")
    told = require_confirmed(store, chosen, purge=options.get("purge"), pinned=pinned)
    removal = store.clear(**options) if keys is None else store.remove(keys, **options)
    removal.notes.extend([told.replace("This takes", "That took")] if told and removal.count and not store.rest else [])
    return removal


def keys_to_keep(records: Iterable[RunRecord]) -> frozenset[str]:
    """The keys that some runs used. A record that cannot be read in full is refused, since it would let entries go."""
    return frozenset(key for record in records for key in record.require_whole().used_keys())


def _record(store: Store, pin: Pin) -> RunRecord:
    log = log_of(store)
    if (header := log.get(pin.id)) and not (record := log.read(header, requests=False)).unread:
        return record
    raise BadInput(f"The pinned run {pin.label} cannot be read, so nothing is removed until it is unpinned.")
