"""The commands that register caches and report on them."""

import click

from cacheapp.cli import context, terminal
from cacheapp.core import wording
from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.stores import layout, sums

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@click.argument("path")
@click.option("--name", help="By default, the folder's name.")
@click.option("--fallback", metavar="DIR", help="A directory that is read second, and never changed.")
@click.option("--untrusted", is_flag=True, help="Answer no look-up until `cacheapp trust`.")
@click.option("--keep-prompts", is_flag=True, help="Store the prompts that clients send.")
def add(path: str, name: str | None, fallback: str | None, untrusted: bool, keep_prompts: bool) -> None:
    """Register a cache of any known format, or those just below a folder. An empty folder is a new cache.

    PATH may also be a zip or tar archive. It is unpacked into the server's storage, and is untrusted.
    """
    place = layout.resolve(path)
    actor = context.start()
    from cacheapp.server.services import caches, uploads

    if uploads.is_packed(path):
        if fallback or keep_prompts:
            raise BadInput("An archive takes neither --fallback nor --keep-prompts.")
        added = uploads.add_archive(actor, place, path, name)
    else:
        options = {"untrusted": untrusted, "keep_prompts": keep_prompts}
        added = caches.add_all(actor, path, name=name, fallback=fallback, start_over=True, **options)
    for cache in added:
        terminal.say(
            f"Registered {cache.name}: {cache.path}" + (f" ({cache.format_title}, read-only)" * cache.read_only)
        )
        if not cache.trusted and cache.read_only:
            terminal.note(f"Run `cacheapp audit {cache.name}` before {cache.format_title} loads it.")
        elif not cache.trusted:
            terminal.note(f"It answers no look-up yet. Run `cacheapp audit {cache.name}`, then `cacheapp trust`.")


@click.command()
@click.argument("name")
def remove(name: str) -> None:
    """Unregister a cache, and forget its history. No file is deleted."""
    actor, cache = context.open_cache(name)
    from cacheapp.server.services import caches

    caches.remove(actor, cache)
    terminal.say(f"Unregistered {cache.name}. Its files are still in {cache.path}")


@click.command("list")
@json_option
def list_caches(as_json: bool) -> None:
    """List the registered caches."""
    actor = context.start()
    from cacheapp.server.services import caches, summary

    summaries = [summary.summarise_now(cache) for cache in caches.visible(actor)]
    if as_json:
        terminal.as_json([{**each.to_json(), "path": each.cache.path} for each in summaries])
    elif not summaries:
        terminal.note("No cache is registered. Add one with `cacheapp add PATH`.")
    else:
        terminal.table(
            ("Name", "Format", "State", "Entries", "Size", "Hit rate", "Path"),
            [
                (
                    each.cache.name,
                    each.cache.format,
                    ", ".join(each.state),
                    f"{each.entries:,}",
                    wording.size(each.bytes),
                    wording.rate(each.cache.hit_rate),
                    each.cache.path,
                )
                for each in summaries
            ],
        )


@click.command()
@click.argument("name", required=False)
def index(name: str | None) -> None:
    """Bring the index of one cache, or of all, up to date."""
    actor = context.start()
    from cacheapp.server.services import caches, summary, usage
    from cacheapp.server.services.index import syncing

    failures = []
    for cache in caches.visible(actor) if name is None else [caches.named_or_at(actor, name)]:
        try:
            caches.require_registered(cache)
            with terminal.progress(f"Indexing {cache.name}") as progress:
                changed = syncing.sync(cache, progress=progress)
            usage.collect(cache)
            terminal.say(f"{cache.name}: {wording.counted(summary.summarise(cache).entries)}, {changed:,} updated")
        except CacheappError as error:
            failures.append(str(error))
    if failures:
        raise BadInput(" ".join(failures))


@click.command()
@click.argument("cache")
@json_option
def stats(cache: str, as_json: bool) -> None:
    """Show a cache's size, counters and savings."""
    _, opened = context.open_cache(cache)
    from cacheapp.server.services import savings, summary

    now = summary.summarise_now(opened)
    if as_json:
        terminal.as_json(now.to_json())
        return
    counted = now.cache
    facts = [
        ("Cache", f"{counted.name} ({', '.join(now.state)})"),
        ("Format", counted.format_title),
        ("Path", counted.path),
    ]
    facts += [("Fallback", counted.fallback_path)] if counted.fallback_path else []
    facts += [("Missing", now.missing)] if now.missing else []
    facts += [("Digest", sums.frozen_digest(counted.path) or "unreadable")] if now.frozen else []
    facts += [("Entries", f"{now.entries:,}"), ("Size", wording.size(now.bytes))]
    facts += [("Hit rate", wording.rate(counted.hit_rate))]
    if counted.lookups or counted.writes:
        facts += [("Hits", f"{counted.hits:,}"), ("Misses", f"{counted.misses:,}")]
        facts += [("Writes", f"{counted.writes:,}"), ("Legacy hits", f"{counted.legacy_hits:,}")]
    for each in savings.savings(counted).models:
        price = "price unknown" if each.dollars is None else wording.dollars(each.dollars)
        facts.append(("Saved", f"{each.model or '(no model)'}: {wording.counted(each.tokens, 'token')}, {price}"))
    terminal.facts(facts)


COMMANDS = [add, remove, list_caches, index, stats]
