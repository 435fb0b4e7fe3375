"""The commands for tokens and signing in."""

from collections.abc import Sequence

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import DOLLARS
from cacheapp.core import wording
from cacheapp.core.errors import BadInput
from cacheapp.server import home
from cacheapp.server.auth.access import READ, ROLES


@click.group()
def token() -> None:
    """Create, list and revoke the tokens that give access to the server."""


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), default=READ, show_default=True, help="Each includes the one before.")
@click.option("--cache", "cache_names", multiple=True, metavar="NAME", help="Only this cache. May be repeated.")
@click.option(
    "--budget", type=DOLLARS, metavar="DOLLARS", help="What its misses may cost the server's keys in a month."
)
def create(name: str, role: str, cache_names: Sequence[str], budget: float | None) -> None:
    """Print a new token. It cannot be shown again."""
    actor = context.start()
    from cacheapp.server.auth import tokens

    scope = [context.registered(each) for each in cache_names]
    terminal.say(tokens.create(actor, name, role, scope, budget))


@token.command("list")
def list_tokens() -> None:
    """List the tokens that are in use."""
    actor = context.start()
    from cacheapp.server.auth import tokens
    from cacheapp.server.stats import budgets

    charges = budgets.this_month()
    rows = [
        (
            each.name,
            each.role,
            "all" if each.all_caches else ", ".join(cache.name for cache in each.caches.all()) or "none",
            "none" if each.budget is None else wording.price(each.budget),
            wording.dollars(charges[each.pk].dollars),
            wording.day(each.created),
            wording.minute(each.last_used) if each.last_used else "never",
        )
        for each in tokens.listed(actor).filter(revoked=None)
    ]
    if rows:
        terminal.table(("Name", "Role", "Caches", "Budget", "Budget used", "Made", "Last used"), rows)
    else:
        terminal.note("There are no tokens. Make one with `cacheapp token create NAME`.")


@token.command()
@click.argument("name")
@click.argument("dollars", type=DOLLARS, required=False)
@click.option("--none", "lift", is_flag=True, help="Lift the budget.")
def budget(name: str, dollars: float | None, lift: bool) -> None:
    """Change what a token's misses may cost the server's keys in a calendar month."""
    if lift == (dollars is not None):
        raise BadInput("Give either the dollars or --none.")
    actor = context.start()
    from cacheapp.server.auth import tokens

    tokens.set_budget(actor, tokens.in_use(actor, name), dollars)
    terminal.say(f"{name} has no budget." if dollars is None else f"{name} may spend {wording.price(dollars)} a month.")


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a token's use, and its browser sign-ins, within 2 seconds."""
    actor = context.start()
    from cacheapp.server.auth import tokens

    tokens.revoke(actor, tokens.in_use(actor, name))
    terminal.say(f"Revoked {name}.")


@click.command()
def link() -> None:
    """Print a link that signs a browser in as an admin. It works for 15 minutes."""
    context.start()
    from cacheapp.server.auth import tokens

    terminal.say(tokens.new_link(home.address()))
