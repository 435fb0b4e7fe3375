"""`cacheapp run`: any program, with its model calls cached."""

import json
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.request import getproxies

import click

from cacheapp.cli import run_summary, terminal
from cacheapp.cli.options import DOLLARS
from cacheapp.cli.terminal import write_file
from cacheapp.client.session import Mode, Session
from cacheapp.core.errors import BadInput, NotFound, Unavailable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.gateway.forward import environment, hooked, placeholders
from cacheapp.gateway.forward.environment import Authority
from cacheapp.gateway.forward.handler import Handler
from cacheapp.gateway.forward.listener import ForwardProxy
from cacheapp.hook import callers
from cacheapp.providers import prices, routes
from cacheapp.runs import config, mixes
from cacheapp.runs.active import ActiveRun, new_header
from cacheapp.runs.explanation import report
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.replay import Replay
from cacheapp.runs.starting import Start, settle
from cacheapp.server import registrations
from cacheapp.stores import locations
from cacheapp.stores.base import Store
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.opener import before_team, open_store
from cacheapp.system import supervise

# A path, since a cache of another project may be registered under this name.
DEFAULT_CACHE = f"./{config.DEFAULT_FOLDER}"
_NOT_AS_CLAIMED, _OVER_BUDGET, _CANNOT_EXECUTE, _NO_SUCH_COMMAND = 3, 4, 126, 127
_LATEST_RUNS = 20


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--cache", "reference", metavar="CACHE", help=f"By default CACHEAPP_LOCATION, or else {DEFAULT_CACHE}.")
@click.option("--remote", metavar="URL", help="A team's cache, which is read second and written too.")
@click.option("--name", metavar="NAME", help="A name for the run.")
@click.option("--offline", is_flag=True, help="Call no provider and change nothing. A miss gives exit 3.")
@click.option("--replay", "replayed", metavar="RUN", help="Offline, with exactly this run's replies and rules.")
@click.option("--refresh", is_flag=True, help="Ask the model again, and replace the entries.")
@click.option("--replicate", metavar="NAME", help="Which samples to get. By default the command's seed; '' for none.")
@click.option("--continue", "continues", metavar="RUN", help="Go on from that run's draws, as its program resumes.")
@click.option("--max-spend", type=DOLLARS, metavar="DOLLARS", help="Refuse new calls once they have cost this. Exit 4.")
@click.option("--max-calls", type=click.IntRange(0), metavar="N", help="Refuse new calls after this many. Exit 4.")
@click.option("--one-draw", is_flag=True, help="Give identical requests one reply.")
@click.option("--no-prompts", is_flag=True, help="Keep no requests with the replies.")
@click.option("--report", "report_file", metavar="FILE", help="Write the figures, and why each call missed, as JSON.")
@click.option("--host", multiple=True, metavar="HOST[:PORT]", help="Also cache HTTPS calls to this host.")
@click.option("--pass", "passed", multiple=True, metavar="HOST[:PORT]", help="Leave this host alone, offline too.")
@click.option("--header", multiple=True, metavar="NAME", help="Make this header part of the key.")
@click.option("--ignore", multiple=True, metavar="FIELD", help="Let a field, such as metadata.user_id, differ.")
@click.option("--mask", multiple=True, metavar="REGEX", help="Let the text that matches differ, in any field.")
@click.option("--mask-in", multiple=True, nargs=2, metavar="FIELD REGEX", help="The same, within one field.")
@click.option("--unordered", multiple=True, metavar="FIELD", help="Let the order of a list differ.")
@click.option("--alias", multiple=True, metavar="HOST[:PORT]=NAME", help="Take hosts with one name for the same host.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(
    command: Sequence[str],
    reference: str | None,
    remote: str | None,
    name: str | None,
    report_file: str | None,
    replayed: str | None,
    alias: Sequence[str],
    mask_in: Sequence[tuple[str, str]],
    max_spend: float | None,
    max_calls: int | None,
    **given: Any,
) -> None:
    """Run a program so that a rerun is free and identical. It needs no edit.

    Identical requests are separate samples, which a rerun gets again in order. The exit status is the command's.
    """
    given |= {flag: list(given[flag]) for flag in ("host", "passed", "header", "ignore", "mask", "unordered")}
    within = {field: [pattern for each, pattern in mask_in if each == field] for field, _ in mask_in}
    flags = RunFlags(alias=dict(map(_parse_alias, alias)), mask_in=within, **given)
    if replayed is not None and (flags.refresh or replace(flags, passed=[]).arguments() or flags.replicate is not None):
        raise BadInput("--replay takes its rules from the run that it replays, and asks no model. Leave the rest out.")
    flags = replace(flags, offline=flags.offline or replayed is not None)
    if flags.offline and flags.refresh:
        raise BadInput("--offline only reads, and --refresh never does. Choose one.")
    program = _find_program(command[0])
    project = config.find()
    flags = flags.with_rules_of(project.flags)
    reference = (
        os.environ.get("CACHEAPP_LOCATION") or project.cache or DEFAULT_CACHE if reference is None else reference
    )
    _check_report_file(report_file)
    warnings.showwarning = lambda message, *rest, **more: terminal.note(f"cacheapp: {message}")
    store, write = _open(reference, offline=flags.offline), not flags.offline
    keeps_prompts = store.takes_prompts
    if write and not store.can.write:
        raise BadInput(f"{reference} is {store.refusal}. Add --offline to replay it.")
    if remote is not None:
        store = before_team(store, _open_team(remote), copies_hits=write)
    replay = None if replayed is None else _find_replay(store, replayed)
    start = (
        Start(replace(replay.flags, passed=flags.passed), "", None) if replay else settle(store, flags, name, command)
    )
    session = Session(store, Mode(not flags.refresh, write, flags.offline, False), store.usage if write else None)
    active = ActiveRun(
        new_header(name, command, "command", start.flags, placeholders.key_variables(os.environ)),
        store,
        keep_prompts=keeps_prompts and not flags.no_prompts,
        replay=replay,
    )
    active.has_replicate_by_variable = bool(start.source)
    for line in run_summary.first_lines(start, None if replay else project):
        terminal.note(f"cacheapp: {line}")
    budget = None if max_spend is max_calls is None else LocalBudget(max_spend, max_calls, registrations.own_prices())
    proxy, handler, status = _execute(command, program, session, active, budget)
    if status >= 0 and budget and budget.refusals:
        status = _OVER_BUDGET

    explain = partial(run_summary.explain, session, active, completely=flags.offline or report_file is not None)
    record, explanations = session.end_run(
        active, supervise.shell_status(status), explain, was_signalled=supervise.was_signalled
    )
    if record.header.totals.unpriced and not locations.is_server(reference):
        record = record.with_own_prices(registrations.own_prices())
    mixed = mixes.mixes_by_cache(record, active.precedents)
    doubts = [*mixed, *mixes.warnings_about(active, record, store, start.interrupted)]
    was_refused = flags.offline and (record.header.totals.misses or active.hosts.refused)
    if status >= 0 and (mixed or was_refused or (replay and replay.differences())):
        status = _NOT_AS_CLAIMED
    if report_file:
        told = report(record, explanations) | ({"warnings": doubts} if doubts else {})
        write_file(report_file, [json.dumps(told, indent=2).encode(), b"\n"])
    with suppress(OSError):
        for line in [*run_summary.lines(reference, store, active, record, explanations, proxy, handler), *doubts]:
            terminal.note(f"cacheapp: {line}")
    supervise.exit_as(status)


def _execute(
    command: Sequence[str], program: str, session: Session, active: ActiveRun, budget: LocalBudget | None
) -> tuple[ForwardProxy, Handler, int]:
    """Run the command behind the proxy."""
    environ, offline = dict(os.environ), active.header.flags.offline
    recorded = active.precedents.latest(_LATEST_RUNS) if offline else []
    stand_ins = placeholders.Placeholders(os.environ, recorded, active.hosts) if offline else None
    session.begin_run(active)
    handler = Handler(active, session.counted_store(), session.explain, stand_ins, budget, write=session.mode.write)
    with tempfile.TemporaryDirectory(prefix="cacheapp-run-") as folder, supervise.watchdog(folder) as watch:
        authority, handler.watch = Authority(folder), partial(hooked.watch, folder)
        proxy = ForwardProxy(handler, authority)
        environ |= stand_ins.variables(folder, proxy.port) if stand_ins else {}
        env = environment.for_program(environ, proxy.url, authority.bundles(environ, offline=offline))
        env |= environment.for_windows_curl(environ, folder, env["CURL_CA_BUNDLE"]) if os.name == "nt" else {}
        env["CACHEAPP_RUN_URL"] = proxy.direct_url
        env |= hooked.install(folder, _hook_settings(proxy, handler, env), environ)
        ended = threading.Event()
        loader = threading.Thread(target=_preload, args=(None if offline else handler, ended))

        def on_start(pid: int) -> None:
            watch(pid)
            supervise.allow_open_files()
            loader.start()

        proxy.start()
        try:
            status = supervise.run(command, program, env, on_start)
        except OSError as error:
            terminal.note(f"cacheapp: Cannot run {command[0]}: {error.strerror}.")
            status = _CANNOT_EXECUTE
        finally:
            ended.set()
            proxy.stop()
            # A thread that is still inside OpenSSL when the process exits crashes it.
            if loader.is_alive():
                loader.join()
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


def _find_replay(store: Store, reference: str) -> Replay:
    """A run that the local cache lacks may be the team's."""
    try:
        header = (log := log_of(store)).find(reference)
    except NotFound:
        if not store.team:
            raise
        header = (log := log_of(store.team)).find(reference)
    return Replay(store, log.read(header, requests=False))


def _preload(handler: Handler | None, ended: threading.Event) -> None:
    """Load what the first miss and the summary need, while the command starts. A very short one needs neither."""
    if handler and not ended.wait(0.1):
        _ = handler.outbound.context
    if not ended.is_set():
        prices.preload()


def _open(reference: str, *, offline: bool) -> Store:
    """Open a cache that is trusted. A registered or a server's cache decides itself whether it takes prompts."""
    if locations.is_server(reference):
        store = open_store(reference, "look_up")
        try:
            _ask_server(store)
        except Unavailable as error:
            if offline:
                raise
            terminal.note(f"cacheapp: {error}")
        return store
    if not (known := registrations.find(reference, everyone := registrations.registrations())):
        return open_store(reference, "look_up")
    registrations.require_trusted(known.name, known.trusted)
    store = open_store(known.path, "look_up", fallback=known.fallback or None)
    assert isinstance(store, FileStore)
    store.name, store.folder_id, store.takes_prompts = known.name, known.folder_id, bool(known.keep_prompts)
    if known.fallback and (other := registrations.find(known.fallback, everyone)) and not other.trusted:
        store.ignore_fallback()
    store.require_present()
    return store


def _open_team(remote: str) -> Store:
    """A wrong token or an unknown cache is refused before the command starts. A server that is down warns later."""
    if locations.is_server(remote):
        team = open_store(remote, "look_up")
        with suppress(Unavailable):
            _ask_server(team)
        return team
    team = _open(remote, offline=False)
    if team.is_on_disk and not os.path.lexists(team.location):
        raise NotFound(f"There is no cache named {remote}, and no such folder. See `cacheapp list`.")
    return team


def _ask_server(store: Store) -> None:
    assert store.rest is not None
    described = store.rest.ask("GET", "")
    registrations.require_trusted(store.location, described["trusted"])
    store.takes_prompts = bool(described["keep_prompts"])


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    is_there = os.path.exists(name) and os.path.basename(name) != name
    terminal.note(f"cacheapp: {name} {'is not executable' if is_there else 'was not found'}.")
    raise click.exceptions.Exit(_CANNOT_EXECUTE if is_there else _NO_SUCH_COMMAND)


def _check_report_file(path: str | None) -> None:
    """Refuse now what could not be written after the run."""
    if path is not None:
        target = locations.resolve(path)
        if os.path.isdir(target) or not os.access(path if os.path.exists(path) else os.path.dirname(target), os.W_OK):
            raise BadInput(f"Cannot write the report {path}: name a file in a folder that you can write to.")


def _parse_alias(text: str) -> tuple[str, str]:
    host, _, name = text.rpartition("=")
    if not host:
        raise BadInput(f"An alias is HOST[:PORT]=NAME, such as 127.0.0.1:8431=local, not {text!r:.80}.")
    return host, name
