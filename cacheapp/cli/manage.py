"""The commands that change a cache."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import click

from cacheapp.audit.drift import parse_digest
from cacheapp.cli import context, options, terminal
from cacheapp.cli.options import cache_argument, purge_option, yes_option
from cacheapp.core import wording
from cacheapp.core.errors import BadInput, CacheMiss
from cacheapp.core.keyset import KeySet
from cacheapp.core.wording import counted
from cacheapp.runs import pins
from cacheapp.server.caches.handle import CacheHandle
from cacheapp.stores import retention
from cacheapp.stores.removal import Removal


@click.command()
@cache_argument
def freeze(reference: str) -> None:
    """Write SHA256SUMS, refuse every change from now on, and print the digest."""
    cache = context.open_cache(reference, "freeze")
    name, was_frozen = cache.name, cache.store.frozen
    with terminal.progress(f"Freezing {name}") as progress:
        digest = cache.freeze(progress)
    terminal.note(f"{name} was frozen already, with the digest:" if was_frozen else f"Froze {name}. Its digest:")
    terminal.say(digest)


@click.command()
@cache_argument
def unfreeze(reference: str) -> None:
    """Let a frozen cache change again."""
    cache = context.open_cache(reference, "freeze")
    name, was_frozen = cache.name, cache.store.frozen
    cache.unfreeze()
    terminal.say(f"Unfroze {name}." if was_frozen else f"{name} is not frozen.")


@click.command()
@cache_argument
@click.option("--expect", metavar="DIGEST", help="Trust it only if it still has the digest that you audited.")
def trust(reference: str, expect: str | None) -> None:
    """Let an untrusted cache answer look-ups, and record its digest."""
    cache = context.registered(reference)
    digest = context.handle_on(cache).trust(None if expect is None else parse_digest(expect))
    terminal.say(f"Trusted {cache.name} with the digest {digest}")


@click.command()
@cache_argument
@yes_option
@purge_option
def clear(reference: str, yes: bool, purge: bool) -> None:
    """Move every entry to the trash, and reset the counters. Other files and the fallback stay."""
    cache = context.open_cache(reference, "remove")
    store = cache.store
    store.require_changeable("remove")
    only, warning = None, None if yes else cache.pin_warning(None, purge=purge)
    if not yes:
        if store.can.list:
            with store.reader() as reader:
                only = KeySet(reader.all_keys())
        count = store.size().entries if only is None else len(only)
        terminal.confirm(f"Clear {store.name}? {_fate(count, purge, warning)}")
        if only is None and store.size().entries != count:
            raise BadInput(f"{store.name} has changed since it was counted, so nothing was removed.", "changed")
    with terminal.progress(f"Clearing {store.name}") as progress:
        removal = cache.clear(purge=purge, progress=progress, only=only, pinned=yes or bool(warning))
    _report(cache, removal)


@click.command()
@cache_argument
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@options.filter_options
@yes_option
@purge_option
def delete(reference: str, keys: Sequence[str], yes: bool, purge: bool, **chosen: str | None) -> None:
    """Move entries to the trash: by key, or all that match every filter given."""
    cache, by_filter = context.open_cache(reference, "remove"), options.parse_filters(chosen)
    if bool(keys) == bool(by_filter):
        raise BadInput("Give either keys or a filter, to say which entries to remove.")
    if by_filter:
        cache.store.refuse_if_frozen()
        keys = cache.matching(by_filter)
    warning = cache.pin_warning(set(keys), purge=purge, rule=by_filter or "")
    if not yes and (warning or (by_filter and (keys or purge))):
        more = " So will what matches in the trash and among earlier versions." * bool(purge and by_filter)
        chose = "what matches" if by_filter else counted(len(keys))
        terminal.confirm(f"Remove {chose} from {cache.name}? {_fate(len(keys), purge, warning)}{more}")
    removal = _remove(cache, keys, rule=by_filter or "", purge=purge, pinned=bool(warning))
    if removal.keys or by_filter or (purge and removal.notes):
        _report(cache, removal)
    if not by_filter and (absent := sorted(set(keys) - set(removal.keys))):
        raise CacheMiss(f"{cache.name} holds no entry under {', '.join(absent)}")


@click.command()
@cache_argument
@click.option("--batch", help="A batch that `cacheapp trash` lists. By default, the last removal.")
@click.option("--replace", is_flag=True, help="Move entries that now have the batch's keys to the trash first.")
def restore(reference: str, batch: str | None, replace: bool) -> None:
    """Bring the last batch back from the trash. Nothing is overwritten, unless you say so.

    For a batch that has only tombstones left, this lets its replies be pushed or imported again.
    """
    if replace and not batch:
        raise BadInput("--replace needs --batch. `cacheapp trash` lists the batches.")
    cache = context.open_cache(reference, "remove")
    with terminal.progress(f"Restoring {cache.name}") as progress:
        restored = cache.restore(batch, progress, replace=replace)
    terminal.say(restored.describe())


@click.command()
@cache_argument
@click.option("--empty", is_flag=True, help="Delete all of it for good.")
@yes_option
def trash(reference: str, empty: bool, yes: bool) -> None:
    """List a cache's trash, or empty it. Batches are kept for 30 days. A size limit may delete them after one day."""
    cache = context.open_cache(reference, "remove")
    if empty:
        selection = None
        if not yes:
            count, selection = cache.files.trash.count_and_hash()
            terminal.confirm(f"Empty the trash of {cache.name}? {_fate(count, purge=True)}")
        terminal.say(f"Deleted {counted(cache.empty_trash(selection))} for good.")
    elif (batches := cache.files.trash.batches()) + (gone := cache.files.bare_tombstones()):
        rows = [(batch.name, wording.minute(batch.time), f"{batch.entries:,}") for batch in batches]
        rows += [(batch.name, wording.minute(batch.time), "only tombstones") for batch in gone]
        terminal.table(("Batch", "When", "Entries"), rows)
    else:
        terminal.note("The trash is empty.")


@click.command()
@cache_argument
@click.option("--older-than", metavar="TIME", help="Remove entries made before this, such as 90d or 12h.")
@click.option("--unused-for", metavar="TIME", help="Remove entries with no hit for this long, such as 4w.")
@click.option("--max-size", metavar="SIZE", help="Remove the least recently used until it fits, such as 500MB.")
@click.option("--keep-run", multiple=True, metavar="RUN", help="Remove what none of these runs used. May be repeated.")
@click.argument("more_runs", nargs=-1, metavar="[RUN]...")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@yes_option
@purge_option
def prune(
    reference: str,
    keep_run: Sequence[str],
    more_runs: Sequence[str],
    dry_run: bool,
    yes: bool,
    purge: bool,
    **limits: str | None,
) -> None:
    """Move entries to the trash by age, last use or total size, or all that some runs did not use.

    With both, what those runs used stays whatever the limits say. So does what a pinned or live run got.
    """
    if more_runs and not keep_run:
        raise BadInput(f"To keep what the run {more_runs[0]} used, write --keep-run before it.")
    retention.require_unit(limits["max_size"])
    cache, runs = context.open_cache(reference, "remove"), [*keep_run, *more_runs]
    records = [cache.runs.find_record(each, complete=True) for each in runs]
    rule = retention.PruneRule.parse(limits, pins.keys_to_keep(records) if runs else None)
    plan = cache.plan_prune(rule)
    for note in filter(None, (rule.caveat, plan.undated_note)):
        terminal.note(note)
    if dry_run:
        for key in plan.keys:
            terminal.say(key)
        terminal.say(f"Would remove {counted(len(plan.keys))}, {wording.size(plan.bytes)}.")
        return
    # Only at a terminal: a prune is often a scheduled job, and its --purge says what is meant.
    if purge and plan.keys and not yes and sys.stdin.isatty():
        terminal.confirm(f"Prune {cache.name}? {_fate(len(plan.keys), purge)}")
    removal = _remove(cache, plan.keys, rule=rule.describe(), purge=purge, reason="pruned")
    _report(cache, removal)


def _fate(count: int, purge: bool, warning: str | None = None) -> str:
    return f"{counted(count)} will {'be deleted for good' if purge else 'go to the trash'}. {warning or ''}".strip()


def _remove(cache: CacheHandle, keys: Collection[str], **options: Any) -> Removal:
    with terminal.progress(f"Removing from {cache.name}") as progress:
        return cache.remove(keys, progress=progress, **options)


def _report(cache: CacheHandle, removal: Removal) -> None:
    can_undo = removal.batch and cache.trusted
    terminal.say(removal.describe() + (f" To undo: cacheapp restore {cache.name}" if can_undo else ""))
