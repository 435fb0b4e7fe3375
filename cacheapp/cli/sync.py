"""`cacheapp push` and `cacheapp pull`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from cacheapp.audit.drift import parse_digest
from cacheapp.cli import context, terminal
from cacheapp.cli.options import json_option
from cacheapp.cli.transfer import report_import
from cacheapp.core.errors import BadInput
from cacheapp.core.keyset import KeySet
from cacheapp.core.progress import Progress
from cacheapp.core.wording import counted
from cacheapp.runs import upkeep
from cacheapp.server.caches.handle import CacheHandle
from cacheapp.transfer.importing import Imported, Importer
from cacheapp.transfer.selected import Selected
from cacheapp.transfer.sync import Sync

run_option = click.option("--run", metavar="RUN", help="Only the replies that this run got, and its record.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would be copied, and change nothing.")


@click.command()
@click.argument("reference", metavar="CACHE")
@click.argument("remote")
@run_option
@click.option("--no-prompts", is_flag=True, help="Leave the requests and prompts out.")
@dry_run_option
@json_option
def push(reference: str, remote: str, run: str | None, no_prompts: bool, dry_run: bool, as_json: bool) -> None:
    """Copy to REMOTE the entries and runs that it lacks, with the checks of `import`.

    REMOTE is a server's cache, a bucket or a folder. On a conflict its entry stays, and each run keeps its own reply.
    A reply that someone removed there is not put back. If it is interrupted, run it again.
    """
    source, target = _open(reference, remote)
    what = _selected(source, run, prompts=not no_prompts and target.keeps_prompts)
    sync = Sync(source.store, Importer(target.store, what, dry_run=dry_run))
    copied = _copy(sync, source, target, "Pushing", dry_run)
    report_import(copied, "Would push" if dry_run else "Pushed", as_json)


@click.command()
@click.argument("remote")
@click.argument("reference", metavar="CACHE")
@run_option
@click.option("--expect", metavar="DIGEST", help="Copy nothing unless REMOTE, or the run, has this digest.")
@click.option("--mirror", is_flag=True, help="Move to the trash what REMOTE lacks, or has another reply for.")
@dry_run_option
@json_option
def pull(
    remote: str, reference: str, run: str | None, expect: str | None, mirror: bool, dry_run: bool, as_json: bool
) -> None:
    """Copy from REMOTE the entries and runs that CACHE lacks, byte for byte, with the checks of `import`.

    On a conflict the entry in CACHE stays. If it is interrupted, run it again.
    """
    if mirror and run:
        raise BadInput("--mirror follows the whole cache, so it takes no --run. See `cacheapp prune --keep-run`.")
    digest = None if expect is None else parse_digest(expect)
    source, target = _open(remote, context.as_new_folder(reference))
    if mirror and target.store.rest:
        raise BadInput("--mirror would remove entries from the team's server. To add yours there, use `cacheapp push`.")
    # Only a copy that stays with you goes byte for byte.
    what = _selected(source, run, prompts=target.keeps_prompts)
    what = what if target.store.rest else replace(what, blanker=None)
    sync = Sync(source.store, Importer(target.store, what, keep_removed=False, dry_run=dry_run))
    if digest:
        published = what if what.prompts else _selected(source, run, prompts=True)
        _with_progress("Checking", lambda progress: sync.expect(digest, progress, published))
    if mirror:
        _remove_surplus(sync, target, dry_run)
    copied = _copy(sync, source, target, "Pulling", dry_run)
    report_import(copied, "Would pull" if dry_run else "Pulled", as_json)
    if digest and (copied.skipped or copied.without_prompt):
        terminal.note("The source has that digest, but this is no exact copy of it, for the reasons above.")
        raise click.exceptions.Exit(1)


def _open(source_reference: str, target_reference: str) -> tuple[CacheHandle, CacheHandle]:
    source, target = context.open_for_runs(source_reference), context.open_cache(target_reference, "write")
    if source.store.location == target.store.location:
        raise BadInput(f"{source_reference} and {target_reference} are the same cache.")
    source.require_trusted()
    target.store.require_changeable("write")
    return source, target


def _selected(source: CacheHandle, run: str | None, *, prompts: bool) -> Selected:
    if run is None:
        return source.select(prompts=prompts)
    return source.select_run(source.runs.find_record(run, requests=prompts), prompts=prompts)


def _copy(sync: Sync, source: CacheHandle, target: CacheHandle, label: str, dry_run: bool) -> Imported:
    with terminal.progress(label) as progress:
        return sync.copy(progress) if dry_run else target.copy_in(sync.copy, source.name, progress)


def _remove_surplus(sync: Sync, target: CacheHandle, dry_run: bool) -> None:
    surplus, conflicts = _with_progress("Comparing", sync.surplus)
    surplus.update(conflicts)
    spared = target.spared()
    if count := sum(key in spared for key in surplus):
        surplus = KeySet(key for key in surplus if key not in spared)
        terminal.note(f"Kept {counted(count)} that a pinned or live run used.")
    if dry_run:
        terminal.note(f"Would move {counted(len(surplus))} to the trash.")
    elif surplus:
        upkeep.keep_as_versions(target.store, [key for key in conflicts if key not in spared])
        removal = _with_progress("Removing", lambda each: target.remove(surplus, reason="mirrored", progress=each))
        terminal.note(f"{removal.describe()} They are listed by: cacheapp trash {target.store.name}")


def _with_progress(label: str, work: Callable[[Progress], Any]) -> Any:
    with terminal.progress(label) as progress:
        return work(progress)
