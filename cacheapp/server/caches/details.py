"""One entry as its file is now, for showing: usable or not, with its findings and its use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from cacheapp.audit import inspection, recording
from cacheapp.audit.findings import Finding
from cacheapp.core.errors import NotFound
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.formats.interface import EntryBytes, EntryRef
from cacheapp.runs.replies import reply_of
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.recordings import as_runs, steps
from cacheapp.system import os_errors


@dataclass(frozen=True, slots=True)
class EntryDetails:
    stored: EntryBytes
    entry: Entry | None
    usable: bool
    findings: list[Finding]
    is_current: bool = True
    """False for an earlier version, and for an entry of the fallback."""
    is_in_fallback: bool = False

    @property
    def key(self) -> str:
        return self.stored.key

    @property
    def reason(self) -> Finding | None:
        """Why a look-up treats the file as a miss."""
        if self.usable:
            return None
        return next((finding for finding in self.findings if finding.code == "failed"), self.findings[0])


def read_details(cache: RegisteredCache, keys: list[str]) -> Iterator[EntryDetails]:
    """Read and inspect each key's entry, passing over those that have none."""
    recorded = steps.by_key(cache, keys)
    indexed = IndexedEntry.objects.filter(cache=cache, key__in=keys).values_list(*EntryRef._fields)
    hints = {row[0]: EntryRef(*row) for row in indexed}
    with cache.store.reader() as reader:
        for key in keys:
            with os_errors.translated(f"read {cache.path}"):
                record = reader.find(key, hints.get(key))
            if record:
                found = inspection.inspect(record)
                difference = found.entry and recording.differs(recorded.get(key, ()), found.entry)
                problems = [*found.problems, difference] if difference else found.problems
                findings = [Finding(code, record.path, key, message) for code, message in problems]
                yield EntryDetails(record, found.entry, found.usable, findings)


def read_version(cache: RegisteredCache, ref: ReplyRef) -> EntryDetails:
    """A reply that a run got, and that is not the cache's entry."""
    held = cache.store.find_reply(ref) if cache.store.medium and re.fullmatch("[0-9a-f]{64}", ref.reply) else None
    recorded = (call for record in as_runs.records(cache).values() for call in record.calls if call.key == ref.key)
    candidates = chain([held], (reply_of(cache.store, call) for call in recorded))
    if not (held := next((each for each in candidates if each and each.entry.ref == ref), None)):
        raise NotFound(f"{cache.name} no longer holds this reply.")
    return _apart(held.stored)


def read_from_fallback(cache: RegisteredCache, key: str) -> EntryDetails | None:
    fallback = cache.store.fallback
    with os_errors.translated(f"read the fallback of {cache.name}"):
        stored = fallback.reader().find(key) if fallback else None
    return replace(_apart(stored), is_in_fallback=True) if stored else None


def _apart(stored: EntryBytes) -> EntryDetails:
    found = inspection.inspect(stored)
    findings = [Finding(code, stored.path, stored.key, message) for code, message in found.problems]
    return EntryDetails(stored, found.entry, found.usable, findings, is_current=False)
