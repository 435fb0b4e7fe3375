"""A small program and the commands, both run in this process, for tests that need many of each."""

import json
import re

import httpx
from click.testing import CliRunner

from cacheapp import Cache, CacheTransport
from cacheapp.cli.main import cacheapp
from tests.support.asks import CHAT


def asking(*turns, system=None, **fields):
    """A request whose turns are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return {"model": "m", "messages": [{"role": "system", "content": system}] * bool(system) + messages, **fields}


def text_of(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        chunks = map(json.loads, re.findall(r"data: ({.*)", response.text))
        return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
    return response.json()["choices"][0]["message"]["content"] if response.is_success else response.status_code


def run(location, url, program, name=None, *, replay=None, rules=None, **options):
    """Run `program(ask)`, or ask a list of requests. Returns the run's id, and what the program returned."""
    with Cache(location, **{"offline": replay is not None, **options}) as cache:
        client = httpx.Client(base_url=url, transport=CacheTransport(cache), timeout=20)

        def ask(body):
            return text_of(client.post(CHAT, json=asking(body) if isinstance(body, str) else body))

        with client, cache.run(name, replay=replay, **rules or {}) as running:
            return running.id, program(ask) if callable(program) else list(map(ask, program))


def command(*arguments, answer=None, status=0):
    """What a command prints. It raises its error, where the real one would print that and exit 2."""
    done = CliRunner().invoke(cacheapp, list(map(str, arguments)), input=answer, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout + done.stderr
