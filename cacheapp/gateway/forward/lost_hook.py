"""A command that sets PYTHONPATH or NODE_OPTIONS would lose the hook. This puts it back, or finds where it is lost."""

import os
import re
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from cacheapp.hook.children import with_hook
from cacheapp.runs.replicates import script_place

Loaders = dict[str, list[str]]
"""By variable: the hook's part of it, and what joins that to the rest."""

SHELL_ASSIGNMENT = r"""^((?:[^'"<`\n]*(?:&&|;))? *(?:export |env )?(?:\w+=[^\s'"]* +)*NAME=)(?=\S)"""
"""Where a script sets the variable NAME for a command. Within quotes or a here-document that could be mere text."""

_POLL_SECONDS, _SHARE_OF_A_CORE = 0.25, 0.02
_INTERPRETER = re.compile(r"(?i)(python|node)[\d.w]*(?:\.exe)?").fullmatch
_ISOLATES = re.compile(r"-[bBdOqPsuv]*[IES]\w*").fullmatch


def with_hook_kept(command: Sequence[str], loaders: Loaders) -> list[str]:
    """The command, with the hook added to what `env` or a shell's script sets those variables to."""
    words = list(command)
    for name, (part, separator) in loaders.items():
        for place, word in enumerate(words):
            if word.startswith(f"{name}=") and "env" in map(os.path.basename, words[:place]):
                words[place] = f"{name}={with_hook({name: word.partition('=')[2]}, loaders)[name]}"
        if (at := script_place(words)) and (found := re.match(SHELL_ASSIGNMENT.replace("NAME", name), words[at])):
            words[at] = found[1] + shlex.quote(part + separator) + words[at][found.end() :]
    return words


def find(pid: int, proxy_url: str, loaders: Loaders, ended: threading.Event) -> Iterator[str]:
    """Watch a command until it ends, and name each Python or Node in it that runs without the hook.

    One must be seen twice. Tools such as uv and tox start short ones that only ask for a version.
    """
    import psutil

    pause, seen = _POLL_SECONDS, set[int]()
    while not ended.wait(pause):
        began, processes, before, seen = time.monotonic(), [], seen, set()
        with suppress(psutil.Error):
            processes = [command := psutil.Process(pid), *command.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error, OSError):
                if cause := _cause(process.exe(), process.cmdline(), process.environ(), proxy_url, loaders):
                    seen.add(process.pid)
                    yield from [cause] * (process.pid in before)
        pause = max(_POLL_SECONDS, (time.monotonic() - began) / _SHARE_OF_A_CORE)


def _cause(program: str, words: list[str], env: dict[str, str], proxy_url: str, loaders: Loaders) -> str | None:
    if not (found := _INTERPRETER(os.path.basename(program))) or env.get("HTTPS_PROXY") != proxy_url:
        return None
    is_python = found[1].lower() == "python"
    language, name = ("Python", "PYTHONPATH") if is_python else ("Node", "NODE_OPTIONS")
    options = takewhile(lambda word: word.startswith("-"), words[1:] if is_python else ())
    if option := next(filter(_ISOLATES, options), None):
        advice = f"Leave out its option {option}"
    elif loaders[name][0] not in env.get(name, ""):
        advice = f'Add to {name}, and do not replace it: {name}="${name}{loaders[name][1]}..."'
    else:
        return None
    return f"{language} ran without the run's hook, so calls may have gone uncached or changed places. {advice}"
