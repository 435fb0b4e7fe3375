"""Reads the records of a registered cache's runs. An attached recording is one of them."""

from itertools import islice

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import NotFound
from cacheapp.core.limits import MIB
from cacheapp.runs.log.base import choose
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import RunCall, RunHeader, RunRecord
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import as_runs

_SEARCHED_CALLS = 200_000


_records: BoundedMemo[object, RunRecord] = BoundedMemo(96 * MIB)


def log_of(cache: RegisteredCache) -> FileRunLog | None:
    cache.store.require_present()
    return FileRunLog(cache.store.medium) if cache.store.medium else None


def headers(cache: RegisteredCache) -> list[RunHeader]:
    """Every run, newest first. An attached recording is one."""
    log = log_of(cache)
    found = [*(log.headers() if log else ()), *(each.header for each in as_runs.records(cache))]
    return sorted(found, key=lambda header: header.started, reverse=True)


def read(cache: RegisteredCache, reference: str | None, *, requests: bool = False) -> RunRecord:
    """The record of the run with this id or name."""
    header, log = choose(headers(cache), reference), log_of(cache)
    if recorded := next((each for each in as_runs.records(cache) if each.header.id == header.id), None):
        return recorded
    if log is None:
        raise NotFound(f"{cache.name} has no such run any more.")
    version = cache.pk, cache.path, header.id, header.totals, header.updated
    if requests or (record := _records.get(version)) is None:
        record = log.read(header, requests=requests)
        if not requests:
            _records.put(version, record, 700 * len(record.calls))
    return record


def users_of(cache: RegisteredCache, key: str) -> tuple[list[tuple[RunHeader, RunCall]], bool]:
    """The latest runs that were served an entry or stored it, and whether every run was searched."""
    found: list[tuple[RunHeader, RunCall]] = []
    log, room = log_of(cache), _SEARCHED_CALLS
    recorded = {each.header.id: each.calls for each in as_runs.records(cache)}
    for header in headers(cache):
        if room <= 0:
            return found, False
        calls = recorded.get(header.id) or (log.calls_with(header, [key]) if log else [])
        found += islice(((header, call) for call in calls if call.key == key and call.has_entry), 1)
        room -= max(header.totals.calls, _SEARCHED_CALLS // 200)
    return found, True


def page(cache: RegisteredCache, header: RunHeader, outcome: str, start: int, count: int) -> list[RunCall]:
    """Some of a run's calls, without reading the rest."""
    if header.source != "recording" and (log := log_of(cache)):
        return log.page(header, outcome, start, count)
    return [call for call in read(cache, header.id).calls if outcome in ("", call.outcome)][start : start + count]
