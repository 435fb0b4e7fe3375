"""Finds the run that a new one follows, though other programs and other jobs of an array may have run since."""

from cacheapp.runs.log import log_of
from cacheapp.runs.record import RunHeader
from cacheapp.runs.replicates import program_of, says_it_resumes, without_resuming
from cacheapp.stores.base import Store

_LATEST_RUNS, _LATEST_RUNS_TO_RESUME = 20, 1_000


def earlier_runs(store: Store, name: str | None, replicate: str | None, *, resumes: bool) -> list[RunHeader]:
    """The runs of a replicate that are over, newest first. If some have this name, only those."""
    headers = log_of(store).stored_headers(_LATEST_RUNS_TO_RESUME if resumes else _LATEST_RUNS)
    alike = [each for each in headers if each.state != "running" and replicate in (None, each.flags.replicate or "")]
    return [each for each in alike if name and each.name == name] or alike


def run_before(earlier: list[RunHeader], command: list[str]) -> RunHeader | None:
    """The run that a command most likely follows. None if its program has had none."""
    own = [each for each in earlier if program_of(each.command) == program_of(command)]
    latest = {tuple(without_resuming(each.command)): each for each in reversed(own)}
    same, resumes = latest.get(tuple(without_resuming(command))), says_it_resumes(command)
    if same and same.why_incomplete:
        return _last_of_chain(same, own)
    if same and resumes and list(same.command) == command:
        return same
    # Its options may have been changed since it stopped, as after a crash with too many workers.
    stopped = [each for each in latest.values() if each.why_incomplete and not (same and same.started > each.started)]
    if resumes and stopped:
        return _last_of_chain(max(stopped, key=lambda each: each.started), own)
    return own[0] if own else None


def _last_of_chain(stopped: RunHeader, newest_first: list[RunHeader]) -> RunHeader:
    """A run that stopped may have been continued, and that one in its turn."""
    for each in reversed(newest_first):
        if each.flags.continues == stopped.id:
            stopped = each
    return stopped
