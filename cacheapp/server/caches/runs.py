"""Takes the records of a registered cache's runs from clients, and explains their misses."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.secrets import blank_command
from cacheapp.runs import upkeep
from cacheapp.runs.explainer import Explainer
from cacheapp.runs.explanation import Explanation, with_causes
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import MISS, RunCall, RunHeader, RunRecord
from cacheapp.server.auth.access import WRITE, Actor
from cacheapp.server.caches import registry
from cacheapp.server.index import indexer
from cacheapp.server.index.requests import IndexedRequests
from cacheapp.server.models import RegisteredCache
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats.ledger import ledger

_EXPLAINING_SECONDS = 2.0


def save_header(actor: Actor, cache: RegisteredCache, header: RunHeader) -> None:
    """Take a header from a client. The totals of a run that has ended are added up here, from its calls."""
    log = _writable_log(actor, cache)
    header = replace(header, command=blank_command(header.command))
    if final := _final_record(log, header.id):
        # A client whose first answer was lost sends the end again.
        if header.ended != final.header.ended:
            raise _is_final(header.id)
    elif header.ended is None:
        log.save_header(header)
    else:
        log.finish(record := log.read(header))
        if not cache.indexing and any(call.outcome == MISS and not call.cause for call in record.calls):
            give_up = time.monotonic() + _EXPLAINING_SECONDS
            told = takewhile(lambda _: time.monotonic() < give_up, explain(cache, record))
            log.save_causes(header.id, with_causes(record, told))


def append(actor: Actor, cache: RegisteredCache, run_id: str, calls: Sequence[RunCall]) -> None:
    log = _writable_log(actor, cache)
    if log.stored_header(run_id) is None:
        raise NotFound(f"There is no run {run_id!r:.80}. PUT its header first.")
    if not (final := _final_record(log, run_id)):
        log.append(run_id, [upkeep.as_copy(call, cache.keep_prompts) for call in calls])
    elif not {(call.identity, call.reply) for call in calls} <= {(call.identity, call.reply) for call in final.calls}:
        raise _is_final(run_id)


def _final_record(log: FileRunLog, run_id: str) -> RunRecord | None:
    """The record of a run that has ended, unless it is damaged. Nobody can change that."""
    header = log.stored_header(run_id)
    return record if header and header.ended and not (record := log.read(header, requests=False)).unread else None


def _is_final(run_id: str) -> BadInput:
    return BadInput(f"The run {run_id} has ended, so its record no longer changes.", "changed")


def explain(cache: RegisteredCache, record: RunRecord) -> Iterator[Explanation]:
    """Explain a run's misses, in order."""
    if any(call.outcome == MISS and not call.cause for call in record.calls):
        ledger.flush()
        indexer.sync_if_small(cache)
    return Explainer(cache.store, IndexedRequests(cache)).explain(record)


def explain_for_good(cache: RegisteredCache, record: RunRecord, most: int | None = None) -> list[Explanation]:
    """Explain a recorded run's first misses, and keep what is told, so that it is the same next time."""
    told = list(islice(explain(cache, record), most))
    if not cache.indexing and (record.header.ended or record.header.state != "running"):
        IndexedRunLog(cache).save_causes(record.header.id, with_causes(record, told))
    return told


def _writable_log(actor: Actor, cache: RegisteredCache) -> FileRunLog:
    actor.require(WRITE)
    registry.require_trusted(cache)
    cache.store.require_changeable("write")
    assert cache.store.medium is not None
    return FileRunLog(cache.store.medium)
