"""Where a cache keeps the records of its runs: in files, or on its server."""

import time
from collections.abc import Iterator

from cacheapp.runs.log.base import NoRuns, RunLog
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.log.on_server import ServerRunLog
from cacheapp.runs.record import COMPANION, HIT
from cacheapp.stores.base import Store


def log_of(store: Store) -> RunLog:
    if store.medium:
        store.require_present()
        return FileRunLog(store.medium)
    return ServerRunLog(store.rest) if store.rest else NoRuns()


def uses(log: RunLog) -> Iterator[tuple[str, float]]:
    """Each key that a recorded run was served, with the time."""
    for header in log.headers():
        if header.totals.hits:
            calls = log.read(header, requests=False).calls
            yield from ((call.key, min(call.time, time.time())) for call in calls if call.outcome in (HIT, COMPANION))
