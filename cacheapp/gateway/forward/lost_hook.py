"""A command that sets PYTHONPATH or NODE_OPTIONS would lose the hook. This puts it back, or finds where it is lost."""

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from cacheapp.hook.children import with_hook
from cacheapp.runs.replicates import script_place

Loaders = dict[str, list[str]]
"""By variable: the hook's part of it, and what joins that to the rest."""

SHELL_ASSIGNMENT = r"""['"<`\n][\s\S]*|((?:^|&&|;) *(?:export |env )?(?:\w+=[^\s'"]* +)*NAME=)(?=\S)(?!""|'')"""
"""Its group is where a script sets the variable NAME. After a quote or a here-document, that could be mere text."""

_POLL_SECONDS, _SHARE_OF_A_CORE = 0.25, 0.02
_INTERPRETER = re.compile(r"(?i)(python|node)[\d.w]*(?:\.exe)?").fullmatch
_ISOLATES = re.compile(r"-[bBdOqPsuv]*[IES]\w*").fullmatch


def with_hook_kept(command: Sequence[str], loaders: Loaders) -> list[str]:
    """The command, with the hook added to what `env` or a shell's script sets those variables to."""
    words, is_after_env = [], False
    for word in command:
        name, is_assignment, value = word.partition("=")
        words.append(f"{name}={with_hook({name: value}, loaders)[name]}" if is_after_env and name in loaders else word)
        is_after_env = os.path.basename(word) == "env" or (is_after_env and bool(is_assignment))
    if place := script_place(words):
        for name, loader in loaders.items():
            words[place] = _with_assignments_kept(words[place], name, "".join(loader))
    return words


def _with_assignments_kept(script: str, name: str, hook: str) -> str:
    escaped = re.sub(r"[^\w/:.-]", r"\\\g<0>", hook)
    return re.sub(SHELL_ASSIGNMENT.replace("NAME", name), lambda found: found[0] + escaped * bool(found[1]), script)


def find(pid: int, proxy_url: str, loaders: Loaders, ended: threading.Event) -> Iterator[str]:
    """Watch a command until it ends, and name each Python or Node in it that has a connection open and no hook."""
    pause = _POLL_SECONDS
    while not ended.wait(pause):
        import psutil  # Slow to import, and a short command has ended by now.

        began, processes = time.monotonic(), []
        with suppress(psutil.Error):
            processes = [command := psutil.Process(pid), *command.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error, OSError):
                cause = _cause(process.exe(), process.cmdline(), process.environ(), proxy_url, loaders)
                if cause and any(each.raddr for each in process.net_connections("tcp")):
                    yield cause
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
