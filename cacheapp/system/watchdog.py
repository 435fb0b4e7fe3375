"""Cleans up after a `cacheapp run` that was killed. It runs as a script, in a session of its own.

Its arguments are a folder, and whether the command has its own process group. Its input is the command's process id,
and then `done` if the run ended in good order.
"""

import os
import sys


def _end(pid: int, has_group: bool) -> None:
    from contextlib import suppress

    import psutil

    doomed = set()
    with suppress(psutil.Error):
        doomed = {(command := psutil.Process(pid)), *command.children(recursive=True)}
    for process in psutil.process_iter() if has_group else ():
        with suppress(OSError):
            if os.getpgid(process.pid) == pid:
                doomed.add(process)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in doomed:
            with suppress(psutil.Error):
                stop(process)
        doomed = set(psutil.wait_procs(doomed, timeout=2)[1])


def main() -> None:
    told = sys.stdin.read().split()
    if "done" not in told:
        import shutil

        shutil.rmtree(sys.argv[1], ignore_errors=True)
        if told:
            _end(int(told[0]), has_group=sys.argv[2] == "True")


if __name__ == "__main__":
    main()
