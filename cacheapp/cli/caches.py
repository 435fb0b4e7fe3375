"""The commands that register caches and report on them."""

from dataclasses import asdict

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import json_option
from cacheapp.core import wording
from cacheapp.core.counts import COUNTERS
from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.providers.spending import Spend, spend_by
from cacheapp.server.caches.handle import CacheFacts
from cacheapp.stores import locations
from cacheapp.stores.opener import is_archive
from cacheapp.stores.retention import PruneRule

_DAYS_SHOWN = 14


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
    place = locations.resolve(path)
    actor = context.start()
    from cacheapp.server.caches import registering, uploads

    if is_archive(place):
        if fallback or keep_prompts:
            raise BadInput("An archive takes neither --fallback nor --keep-prompts.")
        added = uploads.add_archive(actor, place, path, name)
    else:
        options = {"untrusted": untrusted, "keep_prompts": keep_prompts}
        added = registering.add_all(actor, path, name=name, fallback=fallback, start_over=True, **options)
    for cache in added:
        terminal.say(
            f"Registered {cache.name}: {cache.path}" + f" ({cache.store.format.title})" * (not cache.store.can.write)
        )
        if not cache.trusted and (not cache.store.can.write):
            terminal.note(f"Run `cacheapp audit {cache.name}` before {cache.store.format.title} loads it.")
        elif not cache.trusted:
            terminal.note(f"It answers no look-up yet. Run `cacheapp audit {cache.name}`, then `cacheapp trust`.")


@click.command()
@click.argument("name")
def remove(name: str) -> None:
    """Unregister a cache, and forget its history. No file is deleted."""
    cache = context.registered(name)
    from cacheapp.server.caches import registering

    terminal.say(registering.remove(context.start(), cache))


@click.command("list")
@json_option
def list_caches(as_json: bool) -> None:
    """List the registered caches."""
    actor = context.start()
    from cacheapp.server.caches import registry, summary

    summaries = [summary.summarise_now(cache) for cache in registry.visible(actor)]
    if as_json:
        terminal.as_json([{**asdict(each.facts), "path": each.cache.path} for each in summaries])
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
                    wording.size(each.disk_bytes),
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
    from cacheapp.server.background import audits, jobs
    from cacheapp.server.caches import registry, summary
    from cacheapp.server.stats import usage

    failures = []
    for cache in registry.visible(actor) if name is None else [context.registered(name)]:
        try:
            with (
                terminal.progress(f"Indexing {cache.name}") as progress,
                jobs.tracked(cache, jobs.INDEX, also=progress) as job,
            ):
                jobs.resume(cache, jobs.INDEX)
                changed = audits.index(cache, progress=job)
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
    """Show a cache's size, counters, savings and spending."""
    handle = context.open_for_runs(cache)
    store, described, spent = handle.store, handle.describe(), handle.spending()
    if as_json:
        terminal.as_json(asdict(described) | ({"spend": list(map(asdict, spent))} if spent else {}))
        return
    facts = [("Cache", f"{store.name} ({', '.join(described.state(store))})"), ("Format", store.format.title)]
    facts += [("Path", store.location)] + ([("Fallback", store.fallback.location)] if store.fallback else [])
    facts += [("Missing", store.why_missing() or "It cannot be read.")] if described.missing else []
    facts += [("Digest", store.frozen_digest() or "unreadable")] if described.frozen and store.can.list else []
    facts += [("Entries", f"{described.entries:,}"), ("Size", _size(described))]
    if limit := PruneRule.of(handle.limit()).describe():
        facts += [("Limit", limit)]
    facts += [("Hit rate", wording.rate(described.hit_rate))]
    if any(getattr(described, name) for name in COUNTERS):
        shown = [name for name in COUNTERS if name != "legacy_hits" or described.legacy_hits]
        facts += [(name.replace("_", " ").capitalize(), f"{getattr(described, name):,}") for name in shown]
    for each in handle.savings().models:
        price = "price unknown" if each.dollars is None else wording.dollars(each.dollars)
        facts.append(("Saved", f"{each.model or '(no model)'}: {wording.counted(each.tokens, 'token')}, {price}"))
    terminal.facts(facts + [fact for name in ("token", "model", "day") for fact in _spent_by(name, spent)])


def _spent_by(name: str, spent: list[Spend]) -> list[tuple[str, str]]:
    rows = spend_by(spent, name)
    if name == "token" and not any(row.token for row in rows):
        return []
    lines = [
        f"{getattr(row, name) or f'(no {name})'}: {row.amount}, {wording.counted(row.calls, 'call')}" for row in rows
    ]
    if name == "day" and len(lines) > _DAYS_SHOWN:
        lines[_DAYS_SHOWN:] = [f"and {wording.counted(len(lines) - _DAYS_SHOWN, 'earlier day')}, which --json lists"]
    return [(f"Spent by {name}" if place == 0 else "", line) for place, line in enumerate(lines)]


def _size(described: CacheFacts) -> str:
    if described.disk_bytes is None:
        return wording.size(described.bytes)
    trash = f", of which the trash takes {wording.size(described.trash_bytes or 0)}" * bool(described.trash_bytes)
    return f"{wording.size(described.disk_bytes)} on disk{trash}"
