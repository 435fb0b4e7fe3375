"""`cacheapp serve`."""

import os
import webbrowser
from collections.abc import Sequence

import click

from cacheapp.cli import context, terminal
from cacheapp.core.progress import Progress
from cacheapp.core.wording import counted
from cacheapp.server import home, webserver
from cacheapp.stores import locations
from cacheapp.stores.opener import is_archive

_WORTH_A_LINE = 500
_INDEXED_AT_START = 20


@click.command()
@click.argument("directories", nargs=-1, metavar="[DIR]...")
@click.option("--demo", is_flag=True, help="Add a few caches of sample data.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one.")
@click.option("--workers", default=1, show_default=True, type=click.IntRange(1, 256), help="Server processes.")
@click.option("--no-browser", is_flag=True, help="Print the sign-in link, and do not open it.")
def serve(directories: Sequence[str], demo: bool, host: str, port: int, workers: int, no_browser: bool) -> None:
    """Serve the dashboard and REST, and keep the index current. Each DIR, file or archive is registered first."""
    for directory in directories:
        locations.resolve(directory)
    socket_address = webserver.claim(host, port)
    os.environ["_CACHEAPP_HOSTS"] = " ".join(socket_address.host_names)
    os.environ["_CACHEAPP_WORKERS"] = str(workers)
    actor = context.start()

    from cacheapp.server import database
    from cacheapp.server.auth import tokens
    from cacheapp.server.background.watcher import Watcher
    from cacheapp.server.caches import registered, registering, registry, uploads
    from cacheapp.server.demo import setup
    from cacheapp.server.index import indexer

    archives = [path for path in directories if is_archive(locations.resolve(path))]
    with database.write_transaction():
        given = [cache for path in directories if path not in archives for cache in registering.add_all(actor, path)]
    given += [cache for path in archives for cache in uploads.add_once(actor, path)]
    if demo:
        with terminal.progress("Making the sample caches") as progress:
            setup.make(actor, progress)
    for cache in given[:_INDEXED_AT_START]:
        indexer.sync_if_small(cache)
    for cache in registry.visible(actor):
        missing = cache.store.why_missing()
        terminal.note(f"{cache.name}: {cache.path}" + (f". {missing}" if missing else ""))
    for root, format in [] if directories else registering.offered():
        terminal.note(f"Found a cache of {format.title}. Add it on the dashboard, or run: cacheapp add {root}")
    address = home.public_url() or socket_address.url
    home.remember_address(address)
    link = tokens.new_link(address)
    opens_browser = socket_address.is_loopback and not no_browser and not home.public_url()
    browser_link = tokens.new_link(address, single_use=True) if opens_browser else None
    if not socket_address.is_loopback and not address.startswith("https:"):
        terminal.note(
            "Tokens will cross the network unencrypted. Serve a team behind a TLS proxy, with CACHEAPP_URL set."
        )
    watcher = Watcher(registered.sweep, _IndexProgress())

    def when_ready() -> None:
        watcher.start()
        terminal.say(f"Sign in (for 15 minutes; `cacheapp link` prints another): {link}")
        terminal.note("Press Ctrl-C to stop.")
        if browser_link and webserver.has_display():
            webbrowser.open(browser_link)

    try:
        webserver.serve(socket_address, workers, when_ready)
    finally:
        watcher.stop()


class _IndexProgress:
    """Lines, not a bar: several caches may be indexing while the server logs."""

    def __init__(self) -> None:
        self._running: dict[str, Progress] = {}

    def __call__(self, name: str, done: int, total: int) -> None:
        if total < _WORTH_A_LINE:
            return
        if name not in self._running:
            terminal.note(f"Indexing {name}: {counted(total)} to read")
            self._running[name] = terminal.plain_progress(f"Indexing {name}", every=2)
        if done < total:
            self._running[name](done, total)
        else:
            del self._running[name]
            terminal.note(f"Indexed {name}: {counted(total)}")
