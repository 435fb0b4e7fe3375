"""Load from wrk on one core, against a server that is held to another."""

import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from tests.support.programs import eventually

SECONDS, RUNS = 4, 3
_CORES = sorted(os.sched_getaffinity(0))
# wrk has no way to stop after a number of requests. The few that it sends past the last are not waited for.
_ONCE = """
local all, sent, answered, failed = {}, 0, 0, 0
function init(arguments)
  for each in io.open(arguments[1], "rb"):read("*a"):gmatch("%Z+") do all[#all + 1] = each end
end
function request() sent = sent % #all + 1; return all[sent] end
function response(status)
  answered, failed = answered + 1, failed + (status < 300 and 0 or 1)
  if answered == 1 then print("started"); io.flush() end
  if answered == #all then print(failed); os.exit(0) end
end
"""


def on_server_core():
    """For `preexec_fn`."""
    os.sched_setaffinity(0, _CORES[:1])


def _on_client_core():
    os.sched_setaffinity(0, _CORES[-1:])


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
    output = subprocess.check_output(command, text=True, preexec_fn=_on_client_core)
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


def once_each(urls, requests, scratch, headers=None):
    """Requests a second, where each is made once, as in a rerun. Several `urls` share the requests between them."""
    fields = "".join(f"{name}: {value}\r\n" for name, value in {"Host": "localhost", **(headers or {})}.items())
    clients = []
    for number, url in enumerate(urls):
        with (scratch / f"requests-{number}").open("wb") as file:
            for method, path, body in requests[number :: len(urls)]:
                data = body.encode()
                file.write(f"{method} {path} HTTP/1.1\r\n{fields}Content-Length: {len(data)}\r\n\r\n".encode())
                file.write(data + b"\0")
        (scratch / "once.lua").write_text(_ONCE)
        command = [need("wrk"), "-t1", "-c16", "-d1h", "--timeout=60s", "-s", scratch / "once.lua", url, file.name]
        clients.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=_on_client_core))
    next(line for line in clients[0].stdout if line == "started\n")
    start, failed = time.perf_counter(), sum(int(each.communicate()[0].split()[-1]) for each in clients)
    if failed:
        raise SystemExit(f"{failed} of {len(requests)} requests failed.")
    return len(requests) / (time.perf_counter() - start)


def core_share(server, seconds):
    """The percentage of a core that all its processes use, over the next `seconds`."""

    def used():
        return sum(sum(each.cpu_times()[:2]) for each in processes(server))

    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


def until_quiet(server, seconds=2):
    """A server that has just started looks for what changed while it was down."""
    eventually(lambda: core_share(server, seconds) < 10, seconds=900)


def processes(server):
    main = psutil.Process(server.process.pid)
    return [main, *main.children(recursive=True)]


def memory(server):
    """The resident MB of its largest process."""
    return max(each.memory_info().rss for each in processes(server)) / 1e6


def peak_memory(server):
    peaks = (re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text()) for each in processes(server))
    return max(int(peak[1]) for peak in peaks if peak) / 1e3
