"""The list's filters as options of a command, and the entries that they choose."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from cacheapp.cli.context import Opened
from cacheapp.runs.replies import current_keys, require_all_current
from cacheapp.server.auth.access import command_line
from cacheapp.transfer.selected import Selected

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--run", metavar="RUN", help="The replies that the run with this id or name got."),
    click.option("--search", "q", metavar="TEXT", help="Entries whose reply matches."),
    click.option("--in", "in", type=click.Choice(["reply", "prompt", "all"]), help="Where --search looks."),
    click.option("--model", help="Entries of this model."),
    click.option("--served-model", metavar="MODEL", help="Entries that this snapshot answered."),
    click.option("--stored-by", metavar="TOKEN", help="Entries that this token stored."),
    click.option("--finding", metavar="CODE", help="Entries with this finding."),
    click.option("--finish-reason", help="Entries that ended so."),
    click.option("--key-kind", type=click.Choice(["current", "legacy"]), help="Entries under such keys."),
    click.option("--usable", type=click.Choice(["yes", "no"]), help="Entries that a look-up would serve, or not."),
    click.option("--since", metavar="DATE", help="Entries made on this day or later."),
    click.option("--until", metavar="DATE", help="Entries made on this day or earlier."),
)


def filter_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(filters: Mapping[str, str | None]) -> set[str]:
    """The names of the filters that choose something."""
    return {name for name, value in filters.items() if (value or "").strip()} - {"in"}


def describe(filters: Mapping[str, str | None], *, purge: bool) -> str:
    from cacheapp.server.index.filters import Filter

    return Filter.from_params(filters).describe(purge=purge)


def matching(cache: Opened, filters: Mapping[str, str | None]) -> list[str]:
    """The keys that match: by the index of a registered cache, and otherwise by reading every entry."""
    from cacheapp.server.index import scan
    from cacheapp.server.index.filters import Filter

    chosen = Filter.from_params(filters)
    if cache.registration:
        from cacheapp.server.caches.changes import Changes

        return Changes(command_line(), cache.registration).matching(chosen)
    return scan.matching(
        cache.store, chosen, current_keys(cache.store, cache.read_run(chosen.run)) if chosen.run else None
    )


def select(cache: Opened, filters: Mapping[str, str | None], *, prompts: bool) -> Selected:
    if cache.registration:
        from cacheapp.server.caches import exports
        from cacheapp.server.index.filters import Filter

        return exports.choose(command_line(), cache.registration, Filter.from_params(filters), prompts=prompts)
    if given(filters) == {"run"}:
        record = cache.read_run(filters["run"], requests=prompts, complete=True)
        return Selected.of_run(cache.store, record, prompts=prompts)
    if "run" in given(filters):
        require_all_current(cache.store, cache.read_run(filters["run"]))
    if given(filters):
        return Selected(matching(cache, filters), prompts=prompts)
    return Selected(prompts=prompts)
