"""Starts a run's command behind its proxy, and waits for its end."""

import os
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.request import getproxies

import click

from cacheapp.cli import terminal
from cacheapp.client.session import Session
from cacheapp.core.limits import MAX_BYTES
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.gateway.forward import environment, hooked, lost_hook, placeholders
from cacheapp.gateway.forward.environment import Authority
from cacheapp.gateway.forward.handler import Handler
from cacheapp.gateway.forward.listener import ForwardProxy
from cacheapp.hook import callers
from cacheapp.hook.children import with_hook
from cacheapp.providers import prices, routes
from cacheapp.runs.active import ActiveRun
from cacheapp.system import supervise

_CANNOT_EXECUTE, _NO_SUCH_COMMAND = 126, 127
_LATEST_RUNS = 20


def launch(
    command: Sequence[str], program: str, session: Session, active: ActiveRun, budget: LocalBudget | None
) -> tuple[ForwardProxy, Handler, int]:
    """Run the command behind the proxy."""
    environ, offline = dict(os.environ), active.header.flags.offline
    recorded = active.precedents.latest(_LATEST_RUNS) if offline else []
    fake_keys = placeholders.Placeholders(os.environ, recorded, active.hosts) if offline else None
    session.begin_run(active)
    handler = Handler(active, session.counted_store(), session.explain, fake_keys, budget, write=session.mode.write)
    with tempfile.TemporaryDirectory(prefix="cacheapp-run-") as folder, supervise.watchdog(folder) as watch:
        authority, handler.watch = Authority(folder), partial(hooked.watch, folder)
        proxy = ForwardProxy(handler, authority)
        environ |= fake_keys.variables(folder, proxy.port) if fake_keys else {}
        env = environment.for_program(environ, proxy.url, authority.bundles(environ, offline=offline))
        env |= environment.for_windows_curl(environ, folder, env["CURL_CA_BUNDLE"]) if os.name == "nt" else {}
        env["CACHEAPP_RUN_URL"] = proxy.direct_url
        env |= with_hook(environ, loaders := hooked.install(folder, _hook_settings(proxy, handler, env)))
        ended, background = threading.Event(), ThreadPoolExecutor()

        def on_start(pid: int) -> None:
            watch(pid)
            supervise.allow_open_files()
            background.submit(_preload, None if offline else handler, ended)
            background.submit(active.lost_hooks.update, lost_hook.find(pid, proxy.url, loaders, ended))

        proxy.start()
        try:
            status = supervise.run(lost_hook.with_hook_kept(command, loaders), program, env, on_start)
        except OSError as error:
            terminal.note(f"cacheapp: Cannot run {command[0]}: {error.strerror}.")
            status = _CANNOT_EXECUTE
        finally:
            ended.set()
            proxy.stop()
            # A thread that is still inside OpenSSL when the process exits crashes it.
            background.shutdown()
        for kind, what in hooked.notes(folder):
            if kind == "reached":
                active.hosts.note_reached(what)
            elif kind == "refused":
                active.hosts.refused[what] += 1
            else:
                handler.failures[f"A library could not be followed, so its calls may have gone uncached: {what}"] += 1
    return proxy, handler, status


def _hook_settings(proxy: ForwardProxy, handler: Handler, env: Mapping[str, str]) -> dict[str, Any]:
    users_bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return {
        "port": proxy.port,
        "password": proxy.password,
        "offline": handler.offline,
        "paths": routes.patterns(),
        "most_bytes": MAX_BYTES,
        **handler.hosts.patterns(),
        "proxies": getproxies(),
        "bundle": env["REQUESTS_CA_BUNDLE"],
        "users_bundle": users_bundle,
        "outside": callers.current().place,
    }


def _preload(handler: Handler | None, ended: threading.Event) -> None:
    """Load what the first miss and the summary need, while the command starts. A very short one needs neither."""
    if handler and not ended.wait(0.1):
        _ = handler.outbound.context
    if not ended.is_set():
        prices.preload()


def find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    is_there = os.path.exists(name) and os.path.basename(name) != name
    terminal.note(f"cacheapp: {name} {'is not executable' if is_there else 'was not found'}.")
    raise click.exceptions.Exit(_CANNOT_EXECUTE if is_there else _NO_SUCH_COMMAND)
