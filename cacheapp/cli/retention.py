"""`cacheapp limit`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import cache_argument, json_option, yes_option
from cacheapp.core.errors import BadInput
from cacheapp.stores.retention import OPTIONS, PruneRule, require_unit


@click.command()
@cache_argument
@click.option("--max-size", metavar="SIZE", help="Keep the cache and its trash within this much disk, such as 20GB.")
@click.option("--older-than", metavar="TIME", help="Remove entries when they are this old, such as 90d.")
@click.option("--unused-for", metavar="TIME", help="Remove entries when they have had no hit for this long.")
@click.option("--none", "lift", is_flag=True, help="Lift the limit. Pinned runs stay pinned.")
@click.option(
    "--pin", multiple=True, metavar="RUN", help="Keep this run's replies from every refresh, prune, sweep and mirror."
)
@click.option("--unpin", multiple=True, metavar="RUN", help="Undo --pin.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and set nothing.")
@yes_option
@json_option
def limit(
    reference: str,
    lift: bool,
    pin: Sequence[str],
    unpin: Sequence[str],
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **given: str | None,
) -> None:
    """Show or set a standing limit, which the server applies. What you do not give stays as it is.

    A limit needs a registered cache or a server's, and a pin does not. The size counts the trash, which goes first.
    """
    has_values = any(value is not None for value in given.values())
    if lift and has_values:
        raise BadInput("--none lifts the limit, so it takes no new value.")
    if dry_run and (pin or unpin or lift):
        raise BadInput("--dry-run previews a new limit. It goes with none of --pin, --unpin and --none.")
    require_unit(given["max_size"])
    new = PruneRule.parse(given) if has_values else None
    cache = context.open_for_runs(reference)
    for run in pin:
        cache.pin(run)
    for run in unpin:
        cache.unpin(run)
    if new:
        rule = replace(PruneRule.of(cache.limit()), **{name: getattr(new, name) for name in OPTIONS if given[name]})
        terminal.note(cache.preview_limit(rule)["message"])
        if rule.caveat:
            terminal.note(rule.caveat)
        if dry_run:
            return
        if not yes and sys.stdin.isatty():
            terminal.confirm(f"Set the limit to: {rule.describe()}?")
        cache.set_limit(rule)
    elif lift:
        cache.set_limit(None)
    (terminal.as_json if as_json else _print)(cache.limit())


def _print(limit: Any) -> None:
    described = PruneRule.of(limit).describe()
    facts = [("Limit", f"{described}. The server applies it while it runs." if described else "none")]
    facts += [("Pinned", f"{run['name']} ({run['id']})" if run["name"] else run["id"]) for run in limit["pinned"]]
    terminal.facts(facts + [("Problem", limit["problem"])] * bool(limit["problem"]))
