"""The commands that change a cache."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cacheapp.cli import context, terminal
from cacheapp.core import wording
from cacheapp.core.errors import BadInput, CacheMiss
from cacheapp.core.wording import counted

if TYPE_CHECKING:
    from cacheapp.server.models import Cache
    from cacheapp.server.services.changes import Removal

cache_argument = click.argument("reference", metavar="CACHE")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
purge_option = click.option("--purge", is_flag=True, help="Skip the trash, and leave no text in the index.")


@click.command()
@cache_argument
def freeze(reference: str) -> None:
    """Write SHA256SUMS, refuse every change from now on, and print the digest."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes

    was_frozen = cache.store.frozen
    with terminal.progress(f"Freezing {cache.name}") as progress:
        digest = changes.freeze(actor, cache, progress)
    terminal.note(
        f"{cache.name} was frozen already, with the digest:" if was_frozen else f"Froze {cache.name}. Its digest:"
    )
    terminal.say(digest)


@click.command()
@cache_argument
def unfreeze(reference: str) -> None:
    """Let a frozen cache change again."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes

    was_frozen = cache.store.frozen
    changes.unfreeze(actor, cache)
    terminal.say(f"Unfroze {cache.name}." if was_frozen else f"{cache.name} is not frozen.")


@click.command()
@cache_argument
@click.option("--expect", metavar="DIGEST", help="Trust it only if it still has the digest that you audited.")
def trust(reference: str, expect: str | None) -> None:
    """Let an untrusted cache answer look-ups, and record its digest."""
    actor, cache = context.open_cache(reference)
    from cacheapp.audit.drift import parse_digest
    from cacheapp.server.services import changes

    digest = changes.trust(actor, cache, None if expect is None else parse_digest(expect))
    terminal.say(f"Trusted {cache.name} with the digest {digest}")


@click.command()
@cache_argument
@yes_option
@purge_option
def clear(reference: str, yes: bool, purge: bool) -> None:
    """Move every entry to the trash, and reset the counters. Other files and the fallback stay."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes, presence

    presence.require(cache)
    cache.store.refuse_if_frozen()
    if not yes:
        terminal.confirm(f"Clear {cache.name}? {_fate(cache.store.count(), purge)}")
    with terminal.progress(f"Clearing {cache.name}") as progress:
        removal = changes.clear(actor, cache, purge=purge, progress=progress)
    _report(cache, removal)


@click.command()
@cache_argument
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@click.option("--search", "q", metavar="TEXT", help="Remove all entries whose reply matches.")
@click.option("--model", help="Remove all entries of this model.")
@click.option("--stored-by", metavar="TOKEN", help="Remove all entries that this token stored.")
@click.option("--finding", metavar="CODE", help="Remove all entries with this finding.")
@click.option("--finish-reason", help="Remove all entries that ended so.")
@click.option("--key-kind", type=click.Choice(["current", "legacy"]), help="Remove all entries under such keys.")
@yes_option
@purge_option
def delete(reference: str, keys: Sequence[str], yes: bool, purge: bool, **filters: str | None) -> None:
    """Move entries to the trash: by key, or all that match every filter given."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import caches, changes
    from cacheapp.server.services.filters import Filter

    chosen = Filter.from_params(filters)
    if bool(keys) == bool(chosen):
        raise BadInput("Give either keys or a filter, to say which entries to remove.")
    if chosen:
        caches.require_registered(cache)
        cache.store.refuse_if_frozen()
        keys = changes.matching(cache, chosen)
        if keys and not yes:
            terminal.confirm(f"Remove what matches from {cache.name}? {_fate(len(keys), purge)}")
    removal = changes.remove(actor, cache, keys, purge=purge)
    if removal.keys or chosen:
        _report(cache, removal)
    if not chosen and (absent := sorted(set(keys) - set(removal.keys))):
        raise CacheMiss(f"{cache.name} holds no entry under {', '.join(absent)}")


@click.command()
@cache_argument
@click.option("--batch", help="A batch that `cacheapp trash` lists. By default, the last removal.")
def restore(reference: str, batch: str | None) -> None:
    """Bring the last batch back from the trash. Nothing is overwritten."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes

    terminal.say(changes.describe_restored(changes.restore(actor, cache, batch)))


@click.command()
@cache_argument
@click.option("--empty", is_flag=True, help="Delete all of it for good.")
@yes_option
def trash(reference: str, empty: bool, yes: bool) -> None:
    """List a cache's trash, or empty it. Batches are kept for 30 days."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes

    if empty:
        if not yes:
            terminal.confirm(f"Empty the trash of {cache.name}? {_fate(cache.store.trash.count(), purge=True)}")
        terminal.say(f"Deleted {counted(changes.empty_trash(actor, cache))} for good.")
    elif batches := cache.store.trash.batches():
        rows = [(batch.name, wording.minute(batch.time), f"{batch.entries:,}") for batch in batches]
        terminal.table(("Batch", "When", "Entries"), rows)
    else:
        terminal.note("The trash is empty.")


@click.command()
@cache_argument
@click.option("--older-than", metavar="TIME", help="Remove entries made before this, such as 90d or 12h.")
@click.option("--unused-for", metavar="TIME", help="Remove entries with no hit for this long, such as 4w.")
@click.option("--max-size", metavar="SIZE", help="Remove the least recently used until it fits, such as 500MB.")
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@yes_option
@purge_option
def prune(reference: str, dry_run: bool, yes: bool, purge: bool, **limits: str | None) -> None:
    """Move entries to the trash by age, last use or total size."""
    actor, cache = context.open_cache(reference)
    from cacheapp.server.services import changes
    from cacheapp.server.services import prune as pruning

    rule = pruning.Rule.parse(limits)
    planned = pruning.prune(actor, cache, rule, dry_run=True)
    if rule.caveat:
        terminal.note(rule.caveat)
    if dry_run:
        for key in planned.keys:
            terminal.say(key)
        terminal.say(f"Would remove {counted(len(planned.keys))}, {wording.size(planned.bytes)}.")
        return
    # Only at a terminal: a prune is often a scheduled job, and its --purge says what is meant.
    if purge and planned.keys and not yes and sys.stdin.isatty():
        terminal.confirm(f"Prune {cache.name}? {_fate(len(planned.keys), purge)}")
    _report(cache, changes.remove(actor, cache, planned.keys, purge=purge, reason="pruned"))


def _fate(count: int, purge: bool) -> str:
    return f"{counted(count)} will {'be deleted for good' if purge else 'go to the trash'}."


def _report(cache: "Cache", removal: "Removal") -> None:
    undo = f" To undo: cacheapp restore {cache.name}" if removal.batch and cache.trusted else ""
    terminal.say(removal.describe() + undo)
    for note in removal.notes:
        terminal.say(note)


COMMANDS = [freeze, unfreeze, trust, clear, delete, restore, trash, prune]
