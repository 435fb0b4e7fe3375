"""Runs a command with this process's terminal and signals, and sees to it that it does not outlive this process."""

import atexit
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")
_WITHOUT_A_CORE = ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGALRM", "SIGUSR1", "SIGUSR2")
_OPEN_FILES = 10_240
_ending_signal = 0
was_signalled = False
"""Whether the command was told to stop, as by Ctrl-C."""


@contextmanager
def watchdog(folder: str) -> Iterator[Callable[[int], None]]:
    """If this process is killed inside the block, delete a folder and end the process that is named meanwhile."""
    script = os.path.join(os.path.dirname(__file__), "watchdog.py")
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    with subprocess.Popen(
        [sys.executable, "-P", script, folder, str(not _has_terminal())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
        creationflags=flags,
    ) as process:

        def tell(word: object) -> None:
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.write(f"{word}\n".encode())

        try:
            yield tell
        finally:
            tell("done")


def run(command: Sequence[str], program: str, env: Mapping[str, str], on_start: Callable[[int], None]) -> int:
    """Run a command to its end. Returns its status, which is minus the signal if one ended it.

    On a terminal it shares this process's group, so that it can read and Ctrl-C reaches it. Elsewhere it has its own,
    so that a signal to this process or to its group reaches it once.
    """
    own_group, process, early = not _has_terminal(), None, []

    def forward(number: int, frame: object) -> None:
        global was_signalled
        was_signalled |= not signal.Signals(number).name.startswith("SIGUSR")
        if process is None:
            early.append(number)
            return
        with suppress(OSError):
            if own_group:
                os.killpg(process.pid, number)
            elif signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _is_in_the_foreground():
                process.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so for the command too.
    before = {
        number: signal.signal(number, forward) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        group = 0 if own_group else None
        process = subprocess.Popen(command, executable=program, env=env, close_fds=False, process_group=group)
        on_start(process.pid)
        for number in early:
            process.send_signal(number)
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def shell_status(status: int) -> int:
    return 128 - status if status < 0 else status


def exit_as(status: int) -> NoReturn:
    """Exit as the command did: by the same signal if one ended it, so that a shell's loop stops at Ctrl-C."""
    global _ending_signal
    if -status in [getattr(signal, name, None) for name in _WITHOUT_A_CORE]:
        _ending_signal = -status
    gc.freeze()
    sys.exit(shell_status(status))


@atexit.register
def _raise_ending_signal() -> None:
    """Registered at import, and so run after the clean-ups that were registered later."""
    if _ending_signal:
        with suppress(OSError):
            signal.signal(_ending_signal, signal.SIG_DFL)
        os.kill(os.getpid(), _ending_signal)


def allow_open_files() -> None:
    """Raise the limit on descriptors. Each call in flight holds two, and macOS starts a process with room for 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 < soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _has_terminal() -> bool:
    """Whether there is a controlling terminal. On Windows the console always stands for one."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
        return True
    return os.name == "nt"


def _is_in_the_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
