"""Where a cache keeps the records of its runs: in files, or on its server."""

import time
from collections.abc import Iterator
from dataclasses import replace

from cacheapp.runs.log.base import RunLog
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.log.on_server import ServerRunLog
from cacheapp.runs.record import HIT, RunRecord
from cacheapp.stores.base import Store


def log_of(store: Store) -> RunLog | None:
    """None for a cache that keeps no records: one in memory, or another tool's."""
    if store.medium:
        store.require_present()
        return FileRunLog(store.medium)
    return ServerRunLog(store.rest) if store.rest else None


def uses(log: RunLog | None) -> Iterator[tuple[str, float]]:
    """Each key that a recorded run was served, with the time."""
    for header in log.headers() if log else ():
        if log and header.totals.hits:
            calls = log.read(header, requests=False).calls
            yield from ((call.key, min(call.time, time.time())) for call in calls if call.outcome == HIT)


def copy_record(record: RunRecord, store: Store, *, requests: bool) -> bool:
    """Add to a cache what it lacks of a run's record. Returns whether that was anything."""
    log, header = log_of(store), record.header
    if log is None or header.is_within(held := log.get(header.id)):
        return False
    known = {call.identity for call in log.read(held, requests=False).calls} if held else set()
    new = [call for call in record.calls if call.identity not in known]
    if held and not (new or header.ended):
        return False
    log.save_header(replace(header, ended=None))
    log.append(header.id, new if requests else [replace(call, request=None) for call in new])
    if header.ended:
        log.finish(record)
    return True
