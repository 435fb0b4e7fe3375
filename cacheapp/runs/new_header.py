"""The header of a run that begins now: its id, its command, and who runs it at which commit."""

import getpass
import os
import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from cacheapp.core import secrets
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.record import RunHeader, check_name
from cacheapp.system import processes

_LONGEST_WORD, _LONGEST_COMMAND = 20_000, 60_000


_GIT_SECONDS = 2
_COMMIT = re.compile(r"^# branch\.oid ([0-9a-f]{40,64})$", re.MULTILINE).search


def new_header(
    name: str | None, command: Sequence[str], source: str, flags: RunFlags, key_variables: Sequence[str] = ()
) -> RunHeader:
    now = round(time.time(), 6)
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{os.urandom(3).hex()}"
    named = None if name is None else check_name(name)
    header = RunHeader(run_id, now, named, recorded_command(command), source, flags, now)
    header = replace(header, key_version=2)
    if source == "proxy" or flags.offline:
        return header
    header = replace(header, key_variables=key_variables, user=_user(), process=processes.own_name())
    commit, tree_changed = _git_commit()
    return replace(header, commit=commit, tree_changed=tree_changed)


def recorded_command(command: Sequence[str]) -> list[str]:
    """A command without its secrets. Every listing reads it, so a script that is an argument is cut, and says so."""
    blanked = secrets.blank_command(command)
    words = [word if len(word) <= _LONGEST_WORD else f"{word[:_LONGEST_WORD]}[cut]" for word in blanked]
    ends = accumulate(len(word) + 3 for word in words)
    kept = [word for word, end in zip(words, ends, strict=True) if end <= _LONGEST_COMMAND]
    return kept + [f"[{len(words) - len(kept):,} more arguments]"] * (len(kept) < len(words))


def _user() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def _git_commit() -> tuple[str | None, bool | None]:
    """The commit of the repository that the current folder is in, and whether a tracked file differs from it."""
    command = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch --untracked-files=no"
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command.split(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS)
        if found := _COMMIT(status := done.stdout.decode(errors="replace")):
            return found[1], any(not line.startswith("#") for line in status.splitlines())
    return None, None
