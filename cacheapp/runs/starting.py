"""Starts a run: its rules, its replicate, and which run it continues or replays."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cacheapp.core.errors import BadInput, CacheappError, NotFound
from cacheapp.core.wording import counted
from cacheapp.runs.active import ActiveRun
from cacheapp.runs.config import Config
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.new_header import new_header, recorded_command
from cacheapp.runs.record import MAX_NAME, PURGED, RunHeader
from cacheapp.runs.replay import Replay
from cacheapp.runs.replicates import replicate_in, says_it_resumes
from cacheapp.runs.resuming import earlier_runs, run_before
from cacheapp.stores.base import Store


class Start(NamedTuple):
    flags: RunFlags
    source: str = ""
    """Where the replicate was found. It is blank if it was given."""
    interrupted: RunHeader | None = None
    """The run before this one, if that stopped short and this one does not continue it."""
    replay: Replay | None = None
    refreshed: frozenset[str] = frozenset()
    """The keys that this refresh has replaced already, in a run that a budget stopped."""

    def new_run(
        self, store: Store, name: str | None, command: Sequence[str], source: str, key_variables: Sequence[str] = ()
    ) -> ActiveRun:
        flags = replace(self.flags, no_prompts=self.flags.no_prompts or not store.takes_prompts)
        run = ActiveRun(new_header(name, command, source, flags, key_variables), store, replay=self.replay)
        run.has_replicate_by_variable = bool(self.source)
        run.refreshed.update(self.refreshed)
        return run

    def notices(self, project: Config) -> Iterator[str]:
        """What decides which replies the run gets, to be said before it spends."""
        if replicate := self.flags.replicate:
            source = f", from {self.source}. --replicate names another, and --replicate '' none" if self.source else ""
            yield f"Replicate {replicate}{source}."
        if self.flags.continues:
            yield f"Continuing the run {self.flags.continues}: its samples are not given again."
        if self.refreshed:
            kept = counted(len(self.refreshed), "new reply", "new replies")
            yield f"Going on with a refresh that a budget stopped. It keeps the {kept} that it got then."
        if project.flags.rules and not self.replay:
            yield f"{counted(len(project.flags.rules), 'rule')} from {project.path}."


def choose_start(
    store: Store, flags: RunFlags, project: Config, name: str | None, command: Sequence[str], replayed: str | None
) -> Start:
    """`flags` are those that were given. `flags.continues` and `replayed` may each be a run's name."""
    if replayed is not None:
        if replace(flags, passed=[]).arguments() or flags.replicate is not None:
            raise BadInput("A replay takes its rules and its replicate from the run that it replays. Leave them out.")
        replay = _find_replay(store, replayed)
        return Start(replace(replay.flags, passed=flags.passed), replay=replay)
    flags = flags.with_rules_of(project.flags)
    if flags.replicate is not None and not (len(flags.replicate) <= MAX_NAME and flags.replicate.isprintable()):
        raise BadInput(f"A replicate's name is up to {MAX_NAME} printable characters.")
    found, is_found = replicate_in(command, os.environ), flags.replicate is None
    source, replicate = (found.source, found.name) if is_found else ("", flags.replicate)
    if flags.continues is not None:
        continued = log_of(store).find(flags.continues)
        if is_found and not replicate:
            replicate = continued.flags.replicate or ""
        return Start(_continuing(replace(flags, replicate=replicate), continued), source)
    flags, resumes, earlier = replace(flags, replicate=replicate), says_it_resumes(command), list[RunHeader]()
    command = recorded_command(command)
    with suppress(CacheappError):
        # A command that resumes, such as `inspect eval-retry LOG`, may leave the seed to its checkpoint.
        earlier = earlier_runs(
            store, name, None if resumes and is_found and not replicate else replicate, resumes=resumes
        )
        is_purged = store.tombstones().bars_argument if earlier else lambda word: False
        command = [PURGED if is_purged(word) else word for word in command]
    before = run_before(earlier, command)
    if before and resumes:
        is_rerun = not before.why_incomplete and list(before.command) == command
        same_samples = replace(flags, replicate=before.flags.replicate or "")
        if is_rerun and before.flags.continues:
            return Start(replace(same_samples, continues=before.flags.continues), source)
        if not is_rerun and (before.why_incomplete or "eval-retry" in command):
            return Start(_continuing(same_samples, before), source)
    before = before or next(iter(earlier), None)
    if not (before and before.why_incomplete):
        return Start(flags, source)
    is_same_refresh = flags.refresh and before.flags.refresh and list(before.command) == command
    return Start(flags, source, before, refreshed=_kept_by_budget(store, before) if is_same_refresh else frozenset())


def _continuing(flags: RunFlags, before: RunHeader) -> RunFlags:
    """The rest of a refresh that stopped short is a refresh too."""
    goes_on = before.flags.refresh and bool(before.why_incomplete) and not flags.offline
    return replace(flags, continues=before.id, refresh=flags.refresh or goes_on)


def _kept_by_budget(store: Store, before: RunHeader) -> frozenset[str]:
    """After any other stop the user may have changed the model, so the refresh begins again."""
    with suppress(CacheappError):
        record = log_of(store).read(before, requests=False)
        if any(call.reason == "budget" for call in record.calls):
            return frozenset(record.used_keys())
    return frozenset()


def _find_replay(store: Store, reference: str) -> Replay:
    """A run that the local cache lacks may be the team's."""
    try:
        header = (log := log_of(store)).find(reference)
    except NotFound:
        if not store.team:
            raise
        header = (log := log_of(store.team)).find(reference)
    return Replay(store, log.read(header, requests=False))
