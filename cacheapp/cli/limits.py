"""`cacheapp limit`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import cache_argument, json_option, yes_option
from cacheapp.core.errors import BadInput
from cacheapp.runs import pins, upkeep
from cacheapp.runs.log.on_server import ServerRunLog
from cacheapp.server.auth.access import command_line
from cacheapp.stores import locations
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
    if not (new or lift or locations.is_server(reference) or context.registration_of(reference)):
        return _change_pins(context.open_cache(reference, "list"), pin, unpin, as_json)
    cache = _OnServer(reference) if locations.is_server(reference) else _Registered(reference)
    for run in pin:
        cache.pin(run)
    for run in unpin:
        cache.unpin(run)
    if new:
        rule = replace(_rule(cache.read()), **{name: getattr(new, name) for name in OPTIONS if given[name]})
        terminal.note(cache.preview(rule))
        if rule.caveat:
            terminal.note(rule.caveat)
        if dry_run:
            return None
        if not yes and sys.stdin.isatty():
            terminal.confirm(f"Set the limit to: {rule.describe()}?")
        cache.set(rule)
    elif lift:
        cache.set(None)
    return (terminal.as_json if as_json else _print)(cache.read())


def _change_pins(cache: context.Opened, pin: Sequence[str], unpin: Sequence[str], as_json: bool) -> None:
    """For a cache that is not registered, and so has no limit."""
    for run in pin:
        upkeep.pin_run(cache.store, cache.read_run(run, complete=True), requests=False)
    for run in unpin:
        pins.remove(cache.store, run)
    pinned = [each._asdict() for each in pins.listed(cache.store)]
    (terminal.as_json if as_json else _print)(dict.fromkeys(OPTIONS) | {"pinned": pinned, "problem": None})


def _rule(limit: dict[str, Any]) -> PruneRule:
    return PruneRule(*(limit[name] for name in OPTIONS))


def _print(limit: Any) -> None:
    described = _rule(limit).describe()
    facts = [("Limit", f"{described}. The server applies it while it runs." if described else "none")]
    facts += [("Pinned", f"{run['name']} ({run['id']})" if run["name"] else run["id"]) for run in limit["pinned"]]
    terminal.facts(facts + [("Problem", limit["problem"])] * bool(limit["problem"]))


class _Registered:
    def __init__(self, reference: str) -> None:
        self._cache, self._actor = context.registered(reference), command_line()
        from cacheapp.server.caches import limits

        self._limits = limits

    def read(self) -> dict[str, Any]:
        return dict(self._limits.to_json(self._cache))

    def preview(self, rule: PruneRule) -> str:
        return str(self._limits.preview(self._actor, self._cache, rule).describe())

    def set(self, rule: PruneRule | None) -> None:
        self._limits.set_limit(self._actor, self._cache, rule)

    def pin(self, run: str) -> None:
        self._limits.pin(self._actor, self._cache, run)

    def unpin(self, run: str) -> None:
        self._limits.unpin(self._actor, self._cache, run)


class _OnServer:
    def __init__(self, url: str) -> None:
        server = context.open_cache(url, "remove").store.rest
        assert server is not None
        self._server = server

    def read(self) -> dict[str, Any]:
        return self._server.ask("GET", "/limit")

    def preview(self, rule: PruneRule) -> str:
        return str(
            self._server.ask("PUT", "/limit", rule.as_typed() | {"dry_run": True}, slow=True)["preview"]["message"]
        )

    def set(self, rule: PruneRule | None) -> None:
        self._server.ask("PUT" if rule else "DELETE", "/limit", rule and rule.as_typed(), slow=True)

    def pin(self, run: str) -> None:
        self._server.ask("PUT", f"/runs/{ServerRunLog(self._server).find_complete(run).id}/pin")

    def unpin(self, run: str) -> None:
        ids = [each["id"] for each in self.read()["pinned"] if run in (each["id"], each["name"])]
        for each in ids or [quote(run, safe="")]:
            self._server.ask("DELETE", f"/runs/{each}/pin")
