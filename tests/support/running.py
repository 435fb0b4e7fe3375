"""Two ways to be inside a run, each giving an httpx client whose calls belong to it."""

import json
import os
import ssl
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from cacheapp import Cache, CacheTransport
from tests.support.asks import ASK, CHAT
from tests.support.programs import CACHEAPP

# The command: it hands its environment to the test, which then makes the calls, and waits.
_WAITER = """
import json, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
print(json.dumps(dict(os.environ)), flush=True)
sys.stdin.read()
"""


@dataclass
class Inside:
    client: httpx.Client
    env: dict = field(default_factory=dict)
    process: subprocess.Popen | None = None
    report: dict | None = None
    """Filled in at the end, as are the next two."""
    summary: str = ""
    status: int | None = None

    def ask(self, body=ASK, path=CHAT, **options):
        """The reply's text, or the status of an error."""
        response = self.client.post(path, json=body, **options)
        return response.json()["choices"][0]["message"]["content"] if response.is_success else response.status_code

    def counts(self):
        return tuple(self.report[name] for name in ("hits", "misses", "uncached"))


def arguments(flags):
    for name, value in flags.items():
        if value is False:
            continue
        flag = f"--{name.replace('_', '-')}"
        values = [f"{host}={alias}" for host, alias in value.items()] if isinstance(value, dict) else value
        yield from [flag] if value is True else [f"{flag}={each}" for each in ([values] if name == "name" else values)]


@contextmanager
def command(location, url, folder, env=None, **flags):
    report = folder / "report.json"
    line = [*CACHEAPP, "run", "--cache", str(location), "--report", str(report), *arguments(flags)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = {**os.environ, "PYTHONUTF8": "1", **(env or {})}
    report.unlink(missing_ok=True)
    with subprocess.Popen([*line, sys.executable, "-c", _WAITER], env=env, encoding="utf-8", **pipes) as process:
        given = json.loads(process.stdout.readline() or sys.exit(process.stderr.read()))
        verify = ssl.create_default_context(cafile=given["SSL_CERT_FILE"])
        with httpx.Client(base_url=url, proxy=given["HTTPS_PROXY"], verify=verify, timeout=20) as client:
            yield (inside := Inside(client, given, process))
        inside.summary, inside.status = process.communicate("")[1], process.returncode
    assert "Traceback" not in inside.summary, inside.summary
    inside.report = json.loads(report.read_text()) if report.exists() else None


@contextmanager
def block(location, url, folder, env=None, offline=False, refresh=False, no_prompts=False, **flags):
    cache = Cache(location, offline=offline, read=not refresh, token=(env or {}).get("CACHEAPP_TOKEN"))
    client = httpx.Client(base_url=url, transport=CacheTransport(cache), timeout=20)
    with cache, client, cache.run(**flags, keep_prompts=not no_prompts) as run:
        yield (inside := Inside(client))
    inside.report = run.report()
