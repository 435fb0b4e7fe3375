"""The arguments and options that many commands share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cacheapp.core.wording import parse_dollars

if TYPE_CHECKING:
    from cacheapp.server.index.filters import Filter

cache_argument = click.argument("reference", metavar="CACHE")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
purge_option = click.option("--purge", is_flag=True, help="Skip the trash, and leave no text in the index.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
DOLLARS = click.types.FuncParamType(parse_dollars)
Command = TypeVar("Command", bound=Callable[..., Any])
_FILTERS = (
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
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def parse_filters(filters: Mapping[str, str | None]) -> "Filter | None":
    """None if the options choose nothing."""
    if not any(value is not None for value in filters.values()):
        return None
    from cacheapp.server.index.filters import Filter  # Slow to import.

    return Filter.from_given(filters) or None
