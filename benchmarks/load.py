"""Load from wrk on one core, against a server that is held to another."""

import json
import os
import re
import shutil
import socket
import statistics
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from tests.support.programs import eventually

SECONDS, RUNS = 4, 3
_CORES = sorted(os.sched_getaffinity(0))


def on_server_core():
    """For `preexec_fn`."""
    os.sched_setaffinity(0, _CORES[:1])


def need(program):
    if not (found := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")):
        raise SystemExit(f"This benchmark needs {program}.")
    return found


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, port, **options):
    """A server on its own core, once it accepts connections."""

    def accepts():
        assert process.poll() is None, f"{command[0]} has ended"
        with closing(socket.socket()) as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), preexec_fn=on_server_core, **quiet, **options)
    try:
        eventually(accepts, seconds=120)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def wrk(url, script, scratch, *, seconds=SECONDS, all_succeed=True):
    """Requests made, and requests a second, on 16 connections. `script` is Lua that defines `request`."""
    (scratch / "load.lua").write_text(script)
    command = [need("wrk"), "-t1", "-c16", f"-d{seconds}s", "--timeout=30s", "-s", scratch / "load.lua", url]
    output = subprocess.check_output(command, text=True, preexec_fn=lambda: os.sched_setaffinity(0, _CORES[-1:]))
    if "Socket errors" in output or ("Non-2xx" in output and all_succeed):
        raise SystemExit(f"Some requests failed:\n{output}")
    return int(re.search(r"(\d+) requests in", output)[1]), float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


def rate(url, requests, scratch, headers=None):
    """The median rate over `requests`, each a path and a body or None, after a run that warms the server."""
    fields = ", ".join(f"[{json.dumps(name)}] = {json.dumps(value)}" for name, value in (headers or {}).items())
    lines = [
        f'wrk.format("POST", "{path}", headers, [==[{body}]==])' if body else f'wrk.format("GET", "{path}", headers)'
        for path, body in requests
    ]
    script = (
        f"local all, turn = {{}}, 0\nfunction init() local headers = {{{fields}}}\nall = {{{','.join(lines)}}} end\n"
        "function request() turn = turn % #all + 1; return all[turn] end"
    )
    return statistics.median([wrk(url, script, scratch)[1] for _ in range(RUNS + 1)][1:])


def processes(server):
    main = psutil.Process(server.process.pid)
    return [main, *main.children(recursive=True)]


def memory(server):
    """The resident MB of its largest process."""
    return max(each.memory_info().rss for each in processes(server)) / 1e6


def peak_memory(server):
    peaks = (re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text()) for each in processes(server))
    return max(int(peak[1]) for peak in peaks if peak) / 1e3
