"""Keeps the hook in the processes that a program starts, though it sets the variables that load the hook."""

from __future__ import annotations

import os
from _thread import RLock

from . import callers
from .handover import is_the_run, settings
from .patching import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLACE_OF_ENV = 10


def patch_subprocess(subprocess: Any) -> None:
    locks: dict[int, Any] = {}

    @wrap(subprocess.Popen, "__init__")
    def start(original: Any, process: Any, *arguments: Any, **options: Any) -> Any:
        env = os.environ if options.get("env") is None else options["env"]
        # A child whose environment lacks the run's proxy was meant to be cut off from it.
        if len(arguments) > _PLACE_OF_ENV or not is_the_run(str(env.get("HTTPS_PROXY", ""))):
            return original(process, *arguments, **options)
        more = with_hook(env, settings()["loaders"])
        more[callers.PARENT_VARIABLE] = callers.current().child(type(process)).name
        if options.get("env") is not None:
            return original(process, *arguments, **{**options, "env": {**env, **more}})
        # A copy of `os.environ` would lack what native code has set. A forked child takes a lock of its own.
        with locks.setdefault(os.getpid(), RLock()):
            for name, value in more.items():
                os.putenv(name, value)
            return original(process, *arguments, **options)


def with_hook(env: Any, loaders: dict[str, list[str]]) -> dict[str, str]:
    """The variables that load the hook. `loaders` has the hook's part of each, and what joins that to the rest."""
    given = {name: os.fsdecode(env.get(name) or "") for name in loaders}
    return {
        name: given[name] if part in given[name] else separator.join(filter(None, [part, given[name]]))
        for name, (part, separator) in loaders.items()
    }
