"""The commands for tokens and signing in."""

from collections.abc import Sequence

import click

from cacheapp.cli import context, terminal
from cacheapp.core import wording
from cacheapp.server import home
from cacheapp.server.auth.access import READ, ROLES


@click.group()
def token() -> None:
    """Create, list and revoke the tokens that give access to the server."""


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), default=READ, show_default=True, help="Each includes the one before.")
@click.option("--cache", "cache_names", multiple=True, metavar="NAME", help="Only this cache. May be repeated.")
def create(name: str, role: str, cache_names: Sequence[str]) -> None:
    """Print a new token. It cannot be shown again."""
    actor = context.start()
    from cacheapp.server.auth import tokens

    scope = [context.registered(each) for each in cache_names]
    terminal.say(tokens.create(actor, name, role, scope))


@token.command("list")
def list_tokens() -> None:
    """List the tokens that are in use."""
    actor = context.start()
    from cacheapp.server.auth import tokens

    rows = [
        (
            each.name,
            each.role,
            "all" if each.all_caches else ", ".join(cache.name for cache in each.caches.all()) or "none",
            wording.day(each.created),
            wording.minute(each.last_used) if each.last_used else "never",
        )
        for each in tokens.listed(actor).filter(revoked=None)
    ]
    if rows:
        terminal.table(("Name", "Role", "Caches", "Made", "Last used"), rows)
    else:
        terminal.note("There are no tokens. Make one with `cacheapp token create NAME`.")


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a token's use, and its browser sign-ins, within 2 seconds."""
    actor = context.start()
    from cacheapp.server.auth import tokens

    tokens.revoke(actor, name)
    terminal.say(f"Revoked {name}.")


@click.command()
def link() -> None:
    """Print a link that signs a browser in as an admin. It works for 15 minutes."""
    context.start()
    from cacheapp.server.auth import tokens

    terminal.say(tokens.new_link(home.address()))
