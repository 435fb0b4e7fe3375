"""`cacheapp upstream`."""

import os
from collections.abc import Sequence

import click

from cacheapp.cli import context, terminal
from cacheapp.server import home


@click.group()
def upstream() -> None:
    """Add, list and remove the providers that the proxy may forward to."""


@upstream.command()
@click.argument("name")
@click.argument("url")
@click.option("--key-env", metavar="VAR", help="The server's environment variable that holds the provider's key.")
@click.option("--cache", "cache_names", multiple=True, metavar="NAME", help="Only this cache. May be repeated.")
def add(name: str, url: str, key_env: str | None, cache_names: Sequence[str]) -> None:
    """URL is the base URL that a client would use without the proxy."""
    actor = context.start()
    from cacheapp.server.proxy import upstreams

    scope = [context.registered(each) for each in cache_names]
    upstreams.add(actor, name, url, key_env, scope)
    terminal.say(f"Added {name}. Its base URL: {home.address()}/proxy/{scope[0].name if scope else 'CACHE'}/{name}")
    if key_env and not os.environ.get(key_env):
        terminal.note(f"{key_env} is not set here. The server needs it in its own environment when it starts.")


@upstream.command("list")
def list_upstreams() -> None:
    """List the upstreams."""
    context.start()
    from cacheapp.server.proxy import upstreams

    rows = [
        (
            each.name,
            each.url,
            each.key_env or "the client's",
            "all" if each.all_caches else ", ".join(cache.name for cache in each.caches.all()) or "none",
        )
        for each in upstreams.listed()
    ]
    if rows:
        terminal.table(("Name", "URL", "Key", "Caches"), rows)
    else:
        terminal.note("There are no upstreams. Add one with `cacheapp upstream add NAME URL`.")


@upstream.command()
@click.argument("name")
def remove(name: str) -> None:
    """The entries that came from it stay."""
    actor = context.start()
    from cacheapp.server.proxy import upstreams

    upstreams.remove(actor, name)
    terminal.say(f"Removed {name}.")
