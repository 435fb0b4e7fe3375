"""The runs of a registered cache: their records, those that the proxy keeps, and explanations of their misses."""

import hashlib
import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

from cacheapp.core.errors import CacheappError, NotFound
from cacheapp.runs.active import ActiveRun, new_header
from cacheapp.runs.command import without_known_secrets
from cacheapp.runs.explainer import Explainer
from cacheapp.runs.explanation import Explanation
from cacheapp.runs.log import FileRunLog, choose
from cacheapp.runs.record import RunCall, RunFlags, RunHeader, RunRecord
from cacheapp.runs.recorder import Recorder
from cacheapp.server.auth.access import WRITE, Actor
from cacheapp.server.caches import registry
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import as_runs

T = TypeVar("T")
_REFUSAL_SECONDS = 2.0
logger = logging.getLogger(__name__)


class _Latest(Generic[T]):
    """Keeps the few values that were used last."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, name: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if name not in self._values:
                self._values[name] = make()
            self._values.move_to_end(name)
            if len(self._values) > self._most:
                self._values.popitem(last=False)
            return self._values[name]


_explainers: _Latest[Explainer] = _Latest(4)
_on_proxy: _Latest[ActiveRun] = _Latest(256)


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
    return log.read(header, requests=requests)


def save_header(actor: Actor, cache: RegisteredCache, header: RunHeader) -> None:
    """Take a header from a client. The totals of a run that has ended are added up here, from its calls."""
    log = _writable_log(actor, cache)
    header = replace(header, command=without_known_secrets(header.command))
    log.save_header(header if header.ended is None else log.read(header, requests=False).header)


def append(actor: Actor, cache: RegisteredCache, run_id: str, calls: Sequence[RunCall]) -> None:
    log = _writable_log(actor, cache)
    if log.header(run_id) is None:
        raise NotFound(f"There is no run {run_id!r:.80}. PUT its header first.")
    log.append(run_id, calls if cache.keep_prompts else [replace(call, request=None) for call in calls])


def on_proxy(actor: Actor, cache: RegisteredCache, name: str) -> ActiveRun:
    """The run that `Cacheapp-Run` names. Its id comes from its name, so every worker and node adds to one record."""
    # WSGI reads a header as Latin-1.
    name = name.encode("latin-1", "replace").decode(errors="replace").strip()
    is_recorded = actor.can_write and not cache.store.frozen

    def begin() -> ActiveRun:
        header = new_header(name, [], "proxy", RunFlags(one_draw=True, no_prompts=not cache.keep_prompts))
        header = replace(header, id=f"proxy-{hashlib.sha256(name.encode()).hexdigest()[:16]}")
        run = ActiveRun(header, cache.store, keep_prompts=cache.keep_prompts, remember=False)
        if is_recorded and (log := log_of(cache)):
            with suppress(CacheappError):
                run.header = log.header(header.id) or header
                log.save_header(run.header)
            run.recorder = Recorder(log, run.header, lambda error: logger.warning("A run is not recorded. %s", error))
        return run

    return _on_proxy.get((cache.pk, cache.path, cache.keep_prompts, is_recorded, name), begin)


def explainer(cache: RegisteredCache) -> Explainer:
    return _explainers.get((cache.pk, cache.path, cache.fallback), lambda: Explainer(cache.store))


def explain(cache: RegisteredCache, record: RunRecord, seconds: float = math.inf) -> list[Explanation] | None:
    """Explain a run's misses. None if the cache's requests cannot all be read in time; asking again goes on."""
    if not record.header.totals.misses:
        return []
    return list(explainer(cache).explain(record)) if explainer(cache).read(seconds) else None


def explain_now(cache: RegisteredCache, run: ActiveRun | None, call: RunCall) -> str:
    """The line for a refusal in strict replay."""
    return explainer(cache).explain_now(call, run.header if run else None, _REFUSAL_SECONDS)


def _writable_log(actor: Actor, cache: RegisteredCache) -> FileRunLog:
    actor.require(WRITE)
    registry.require_trusted(cache)
    cache.store.require_changeable("write")
    assert cache.store.medium is not None
    return FileRunLog(cache.store.medium)
