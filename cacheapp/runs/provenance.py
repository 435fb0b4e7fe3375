"""Who makes a run, and from which commit."""

import getpass
import re
import subprocess
from contextlib import suppress

_GIT_SECONDS = 2
_COMMIT = re.compile(r"^# branch\.oid ([0-9a-f]{40,64})$", re.MULTILINE).search


def user() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def commit() -> tuple[str | None, bool | None]:
    """The commit of the repository that the current folder is in, and whether a tracked file differs from it."""
    command = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch --untracked-files=no"
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command.split(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS)
        if found := _COMMIT(status := done.stdout.decode(errors="replace")):
            return found[1], any(not line.startswith("#") for line in status.splitlines())
    return None, None
