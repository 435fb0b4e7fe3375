"""`cacheapp run`: any program, with its model calls cached."""

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import click

from cacheapp.cli import run_summary, terminal
from cacheapp.cli.options import DOLLARS
from cacheapp.cli.run_caches import open_team, open_trusted
from cacheapp.cli.run_launch import find_program, launch
from cacheapp.cli.terminal import write_file
from cacheapp.client.session import Mode, Session
from cacheapp.core.errors import BadInput
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.gateway.forward import placeholders
from cacheapp.runs import config, doubts
from cacheapp.runs.explanation import report
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.starting import choose_start
from cacheapp.server import registrations
from cacheapp.stores import locations
from cacheapp.stores.opener import before_team
from cacheapp.system import supervise

# A path, since a cache of another project may be registered under this name.
DEFAULT_CACHE = f"./{config.DEFAULT_FOLDER}"
_NOT_AS_CLAIMED, _OVER_BUDGET = 3, 4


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
    flags = replace(flags, offline=flags.offline or replayed is not None)
    if flags.offline and flags.refresh:
        raise BadInput(
            f"{'--offline' if replayed is None else '--replay'} only reads, and --refresh never does. Choose one."
        )
    program, project = find_program(command[0]), config.find()
    reference = (
        os.environ.get("CACHEAPP_LOCATION") or project.cache or DEFAULT_CACHE if reference is None else reference
    )
    _check_report_file(report_file)
    warnings.showwarning = lambda message, *rest, **more: terminal.note(f"cacheapp: {message}")
    store, write = open_trusted(reference, offline=flags.offline), not flags.offline
    if write and not store.can.write:
        raise BadInput(f"{reference} is {store.refusal}. Add --offline to replay it.")
    if remote is not None:
        store = before_team(store, open_team(remote), copies_hits=write)
    start = choose_start(store, flags, project, name, command, replayed)
    session = Session(store, Mode(not start.flags.refresh, write, flags.offline, False), store.usage if write else None)
    active = start.new_run(store, name, command, "command", placeholders.key_variables(os.environ))
    for line in start.notices(project):
        terminal.note(f"cacheapp: {line}")
    budget = None if max_spend is max_calls is None else LocalBudget(max_spend, max_calls, registrations.own_prices())
    proxy, handler, status = launch(command, program, session, active, budget)
    if status >= 0 and budget and budget.refusals:
        status = _OVER_BUDGET

    explain = partial(run_summary.explain, session, active, completely=flags.offline or report_file is not None)
    record, explanations = session.end_run(
        active, supervise.shell_status(status), explain, was_signalled=supervise.was_signalled
    )
    if record.header.totals.unpriced and not locations.is_server(reference):
        record = record.with_own_prices(registrations.own_prices())
    mixed = doubts.mixes_by_cache(record, active.precedents)
    warned = [*mixed, *doubts.warnings_about(active, record, store, start.interrupted)]
    was_refused = flags.offline and (record.header.totals.misses or active.hosts.refused or active.lost_hooks)
    if status >= 0 and (mixed or was_refused or (start.replay and start.replay.differences())):
        status = _NOT_AS_CLAIMED
    if report_file:
        told = report(record, explanations) | ({"warnings": warned} if warned else {})
        write_file(report_file, [json.dumps(told, indent=2).encode(), b"\n"])
    with suppress(OSError):
        for line in [*run_summary.lines(reference, store, active, record, explanations, proxy, handler), *warned]:
            terminal.note(f"cacheapp: {line}")
    supervise.exit_as(status)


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
