"""Who made a run, from which commit and with which clients. In a record, all of this is only a claim."""

import getpass
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from cacheapp.core.jsontext import Node

MAX_CLIENTS = 20
_LONGEST, _GIT_SECONDS = 200, 2
_COMMIT = re.compile(r"^# branch\.oid ([0-9a-f]{40,64})$", re.MULTILINE).search


@dataclass(frozen=True, slots=True)
class Provenance:
    user: str | None = None
    commit: str | None = None
    tree_changed: bool | None = None
    """Whether a file that git tracks differed from the commit."""
    clients: Sequence[str] = ()
    """The `User-Agent` of each client that made a call."""

    @classmethod
    def here(cls) -> Self:
        """This user, and the repository that the current folder is in."""
        user = commit = tree_changed = None
        with suppress(KeyError, OSError):
            user = getpass.getuser()
        command = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch --untracked-files=no"
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command.split(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS)
            if found := _COMMIT(status := done.stdout.decode(errors="replace")):
                commit, tree_changed = found[1], any(not line.startswith("#") for line in status.splitlines())
        return cls(user, commit, tree_changed)

    def to_json(self) -> dict[str, Any]:
        return {"user": self.user, "commit": self.commit, "tree_changed": self.tree_changed, "clients": [*self.clients]}

    @classmethod
    def from_json(cls, body: Node) -> Self:
        user, commit = (body[name].text[:_LONGEST] or None for name in ("user", "commit"))
        changed, clients = body["tree_changed"].value, [each.text[:_LONGEST] for each in body["clients"]]
        return cls(user, commit, changed if isinstance(changed, bool) else None, tuple(clients[:MAX_CLIENTS]))
