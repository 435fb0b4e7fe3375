"""Settles a new run's replicate, and which run it continues."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.record import MAX_NAME, RunHeader
from cacheapp.runs.replicates import replicate_in, says_it_resumes
from cacheapp.stores.base import Store

_LATEST_RUNS = 20


class Start(NamedTuple):
    flags: RunFlags
    source: str
    """Where the replicate was found. It is blank if it was given."""
    interrupted: RunHeader | None
    """The run before this one, if that stopped short and this one does not continue it."""


def settle(store: Store, flags: RunFlags, name: str | None, command: Sequence[str]) -> Start:
    """`flags.continues` may be a run's name."""
    if flags.replicate is not None and not (len(flags.replicate) <= MAX_NAME and flags.replicate.isprintable()):
        raise BadInput(f"A replicate's name is up to {MAX_NAME} printable characters.")
    found = replicate_in(command, os.environ)
    is_found = flags.replicate is None
    source, replicate = (found.source, found.name) if is_found else ("", flags.replicate)
    if flags.continues is not None:
        continued = log_of(store).find(flags.continues)
        if is_found and not replicate:
            replicate = continued.flags.replicate or ""
        return Start(replace(flags, replicate=replicate, continues=continued.id), source, None)
    flags, before, resumes = replace(flags, replicate=replicate), None, says_it_resumes(command)
    with suppress(CacheappError):
        # A command that resumes, such as `inspect eval-retry LOG`, may leave the seed to its checkpoint.
        takes_any = resumes and is_found and not replicate
        alike = (
            each
            for each in log_of(store).headers(_LATEST_RUNS)
            if each.state != "running" and name in (None, each.name)
        )
        before = next((each for each in alike if takes_any or (each.flags.replicate or "") == replicate), None)
    if before and resumes:
        is_rerun = not before.why_incomplete and list(before.command) == list(command)
        continued_id = before.flags.continues if is_rerun else before.id
        if continued_id and (is_rerun or before.why_incomplete or "eval-retry" in command):
            return Start(replace(flags, continues=continued_id, replicate=before.flags.replicate or ""), source, None)
    return Start(flags, source, before if before and before.why_incomplete else None)
