"""`Run`: what `with cache.run() as run` gives."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from cacheapp.client.session import Session, logger
from cacheapp.client.warning import warn
from cacheapp.core.errors import BadInput, CacheappError, CacheMiss
from cacheapp.runs.flags import RunFlags

if TYPE_CHECKING:
    from cacheapp.runs.active import ActiveRun
    from cacheapp.runs.explanation import Explanation
    from cacheapp.runs.record import RunRecord

_EXPLAINING_SECONDS = 1.0


class Run:
    """One execution of a program against a cache. Its figures are live inside the block, and final after it."""

    def __init__(self, session: Session, active: "ActiveRun") -> None:
        self._session, self._active = session, active
        self._explained: Sequence[Explanation] = []

    @property
    def id(self) -> str:
        return self._active.header.id

    @property
    def name(self) -> str | None:
        return self._active.header.name

    @property
    def calls(self) -> int:
        return len(self._active.calls) - self._count("kept")

    @property
    def hits(self) -> int:
        return self._count("hit")

    @property
    def misses(self) -> int:
        return self._count("miss")

    @property
    def uncached(self) -> int:
        """The calls whose replies no cache would keep, such as errors."""
        return self._count("uncached")

    def report(self) -> dict[str, Any]:
        """What `cacheapp why --json` prints: the run's figures, and an explanation of each miss."""
        from cacheapp.runs.explanation import report

        record = self._active.record()
        if self._session.store is None or len(self._explained) == record.header.totals.misses:
            return report(record, self._explained)
        self._session.requests.read()
        return report(record, self._session.explainer.explain(record, self._active.rules))

    def _end(self, exit_status: int) -> "RunRecord":
        def explain(record: "RunRecord") -> "list[Explanation]":
            with suppress(CacheappError):
                if self._active.is_recorded and self._session.store and self._session.store.medium:
                    return self._session.explain_within(_EXPLAINING_SECONDS, self._active, record)
            return []

        record, self._explained = self._session.end_run(self._active, exit_status, explain)
        return record

    def __repr__(self) -> str:
        return f"<Run {self.name or self.id} calls={self.calls} hits={self.hits} misses={self.misses}>"

    def _count(self, outcome: str) -> int:
        return sum(call.outcome == outcome for call in self._active.calls.copy())


@contextmanager
def running(session: Session, name: str | None, given: dict[str, Any], replayed: str | None) -> Iterator[Run]:
    """`given` are fields of `RunFlags`, as `Cache.run` takes them."""
    from cacheapp.hook import callers
    from cacheapp.runs import config, doubts, starting
    from cacheapp.stores.memory import MemoryStore

    mode = session.mode
    given |= {flag: _listed(given[flag]) for flag in ("ignore", "mask", "unordered", "header")}
    given |= {
        "alias": dict(given["alias"] or {}),
        "mask_in": {name: _listed(each) for name, each in (given["mask_in"] or {}).items()},
    }
    flags = RunFlags(offline=mode.offline, refresh=not mode.read and session.store is not None, **given)
    if replayed is not None and not mode.offline:
        raise BadInput("A replay needs Cache(..., offline=True).")
    store, project = session.store or MemoryStore(), config.find()
    start = starting.choose_start(store, flags, project, name, sys.orig_argv, replayed)
    active, replay = start.new_run(store, name, sys.orig_argv, "python"), start.replay
    for notice in start.notices(project):
        logger.info(notice)
    callers.install()
    active.outside = callers.start_over()
    session.begin_run(active)
    status, run = 1, Run(session, active)
    try:
        yield run
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        # A forked child leaves the block too, and the run is its parent's.
        if session.run is active:
            session.run = None
            record = run._end(status)
            mixes = doubts.mixes_by_cache(record, active.precedents)
            for doubt in [*mixes, *doubts.warnings_about(active, record, store, start.interrupted)]:
                warn(doubt)
    if replay and (differences := [f"{run.misses:,} of its calls missed."] * bool(run.misses) + replay.differences()):
        raise CacheMiss(f"The replay differs. {' '.join(differences)}")


def _listed(values: Iterable[Any]) -> list[str]:
    """One string stands for a list of one, and a compiled pattern for its text."""
    given = [values] if isinstance(values, str) or hasattr(values, "pattern") else values
    return [str(getattr(each, "pattern", each)) for each in given]
