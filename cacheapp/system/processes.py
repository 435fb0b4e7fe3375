"""Names a process, so that another on the same machine can tell at once that it has been killed."""

import hashlib
import os
import platform
from contextlib import suppress
from functools import cache

ENDED = "ended"
"""Stands for a process that is known to be over."""


def own_name() -> str:
    return f"{_machine()}:{os.getpid()}"


def has_ended(name: str) -> bool:
    """Whether a process is known to be over. Of one on another machine, nothing is known."""
    machine, _, pid = name.partition(":")
    if name == own_name() or machine != _machine() or not (pid.isascii() and pid.isdigit() and len(pid) < 10):
        return name == ENDED
    import psutil  # Slow to import, and needed only where two processes meet.

    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@cache
def _machine() -> str:
    """Containers may share a host's name, and still number their processes apart."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{platform.node()} {namespace}".encode(errors="replace")).hexdigest()[:12]
