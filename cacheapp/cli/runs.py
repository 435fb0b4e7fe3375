"""The commands that read the records of runs: `runs` and `why`."""

import shlex
from collections import Counter
from collections.abc import Sequence

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import json_option
from cacheapp.cli.terminal import result, styled
from cacheapp.core import wording
from cacheapp.core.lookup import describe
from cacheapp.core.wording import counted
from cacheapp.runs import config
from cacheapp.runs.explanation import Explanation, causes, report
from cacheapp.runs.record import UNCACHED, RunHeader, RunRecord
from cacheapp.runs.rule_finder import FoundRules, find_rules
from cacheapp.server import registrations
from cacheapp.server.caches.handle import CacheHandle

_SHOWN_CAUSES, _SHOWN_KEYS, _COMMAND_LENGTH = 20, 3, 60


@click.command()
@click.argument("reference", metavar="CACHE")
@click.option("--delete", metavar="RUN", help="Delete a run's record, and the earlier versions that only it got.")
@json_option
def runs(reference: str, delete: str | None, as_json: bool) -> None:
    """List a cache's runs, newest first."""
    if delete is not None:
        _delete(context.open_cache(reference, "remove"), delete, as_json)
        return
    cache = context.open_for_runs(reference)
    headers = _priced(cache)
    if as_json:
        terminal.as_json([header.to_json() for header in headers])
    elif headers:
        headings = (
            "Id",
            "Name",
            "By",
            "Started",
            "Exit",
            "Calls",
            "Hits",
            "Misses",
            "Uncached",
            "Spent",
            "Saved",
            "Command",
        )
        terminal.table(headings, map(_row, headers))
    else:
        terminal.note("The cache has no record of a run. `cacheapp run` leaves one, unless it is offline.")
    if gap := cache.runs.why_incomplete():
        terminal.note(gap)
    if headers:
        _warn_if_untrusted(cache)


@click.command()
@click.argument("reference", metavar="CACHE")
@click.argument("run", required=False)
@click.option("--save", is_flag=True, help="Write the rules that would have made the run hit to cacheapp.toml.")
@json_option
def why(reference: str, run: str | None, save: bool, as_json: bool) -> None:
    """Explain the misses of a run: by default the latest, or else the one with this id or name."""
    cache = context.open_for_runs(reference)
    record = cache.runs.find_record(run, requests=True)
    with terminal.progress("Reading requests") as progress:
        explanations = cache.explain(record, progress)
    if as_json:
        terminal.as_json(report(record, explanations))
    else:
        _print(record, explanations)
    if save:
        _save_rules(find_rules(cache.store, record, explanations), len(explanations))
    if record.unread:
        terminal.note(f"{counted(record.unread, 'line')} of the record cannot be read, so calls may be missing.")
    _warn_if_untrusted(cache)


def _save_rules(found: FoundRules, misses: int) -> None:
    for flag in found.refused:
        terminal.note(f"Left out {flag}, since it would give different questions one answer.")
    if not found.rules.rules:
        terminal.note("No rule would have made these calls hit, so nothing was saved.")
        return
    path = config.save(found.rules)
    terminal.note(
        f"Saved to {path}. With these rules, {found.covered:,} of {counted(misses, 'miss', 'misses')} would have hit:"
    )
    for words in found.rules.rules:
        terminal.note(f"  {shlex.join(words)}")


def _delete(cache: CacheHandle, reference: str, as_json: bool) -> None:
    versions = cache.delete_run(header := cache.runs.find(reference))
    if as_json:
        terminal.as_json({"deleted": header.id, "versions": versions})
    else:
        terminal.say(f"Deleted the run {header.label}, and {counted(versions, 'earlier version')}. Its entries stay.")


def _row(header: RunHeader) -> list[str]:
    totals, command = header.totals, " ".join(shlex.join(header.command).split())
    status = header.state if header.exit_status is None else str(header.exit_status)
    counts = [f"{count:,}" for count in (totals.calls, totals.hits, totals.misses, totals.uncached)]
    money = [wording.dollars(each) for each in (totals.spent, totals.saved)]
    shown = command[:_COMMAND_LENGTH] + "…" * (len(command) > _COMMAND_LENGTH)
    return [
        header.id,
        header.name or "",
        header.user or "",
        wording.minute(header.started),
        status,
        *counts,
        *money,
        shown,
    ]


def _priced(cache: CacheHandle) -> list[RunHeader]:
    """The runs, with this machine's own prices, as `run` shows them. A server applies its own."""
    headers, own = cache.runs.headers(), {} if cache.store.rest else registrations.own_prices()
    for place, header in enumerate(headers):
        if own and header.totals.unpriced and not header.totals.has_own_prices:
            calls = cache.runs.read(header, requests=False).calls
            headers[place] = RunRecord(header, calls).with_own_prices(own).header
    return headers


def _print(record: RunRecord, explanations: Sequence[Explanation]) -> None:
    header, totals = record.header, record.header.totals
    title = f"Run {header.id}" + (f" ({header.name})" if header.name else "")
    counts = f"{counted(totals.hits, 'hit')} and {counted(totals.misses, 'miss', 'misses')}"
    result(styled(title, bold=True), styled(f": {counts} in {counted(totals.calls, 'call')}."))
    found = causes(explanations)
    for cause in found[:_SHOWN_CAUSES]:
        result()
        terminal.say(cause.describe())
        for each in cause.misses[:_SHOWN_KEYS]:
            result(styled(f"  {each.key}" + (f", nearest to {each.nearest[:12]}" if each.nearest else ""), dim=True))
    if len(found) > _SHOWN_CAUSES or any(cause.count > _SHOWN_KEYS for cause in found):
        result()
        terminal.say("Not every miss is shown. --json lists them all.")
    for reason, count in Counter(call.reason for call in record.calls if call.outcome == UNCACHED).most_common():
        result()
        terminal.say(f"{counted(count, 'call')} could not be cached ({describe(reason or 'unknown')}).")


def _warn_if_untrusted(cache: CacheHandle) -> None:
    if not cache.trusted:
        terminal.note(f"{cache.store.name} is not trusted, so its records are only a claim.")
