"""The commands that move entries between caches, or compare them: export, import and diff."""

import os
import shlex
import sys
from contextlib import ExitStack
from dataclasses import asdict

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import filter_options, json_option, parse_filters
from cacheapp.cli.terminal import check_not_input, result, styled, write_file
from cacheapp.core.errors import BadInput
from cacheapp.core.wording import counted
from cacheapp.runs.replies import RunReplies
from cacheapp.stores.opener import Source
from cacheapp.stores.reader import Reader
from cacheapp.transfer import call_rows, compare, importing, publishing
from cacheapp.transfer import export as exporting
from cacheapp.transfer.selected import Selected

_SHOWN = 20


@click.command()
@click.argument("reference", metavar="CACHE")
@click.option(
    "--format", type=click.Choice(list(exporting.CONTENT_TYPES)), help="By default that of FILE, or else jsonl."
)
@click.option("--output", "-o", metavar="FILE", help="By default, standard output.")
@click.option("--no-prompts", is_flag=True, help="Leave the requests and prompts out.")
@click.option("--calls", is_flag=True, help="With --run: a row for each call, in order, for analysis.")
@click.option("--allow-secrets", is_flag=True, help="Also take replies that seem to hold a secret or a prompt.")
@filter_options
def export(
    reference: str,
    format: str | None,
    output: str | None,
    no_prompts: bool,
    calls: bool,
    allow_secrets: bool,
    **filters: str | None,
) -> None:
    """Write entries as JSON Lines, as CSV, or as a zip that R can use: all, or those that match every filter.

    A zip of `--run RUN` is exactly what the run got, frozen: the file to publish with a paper.
    """
    extension = os.path.splitext(output or "")[1].removeprefix(".").lower()
    format = format or (extension if extension in exporting.CONTENT_TYPES else "jsonl")
    to_terminal = output in (None, "-") and sys.stdout.isatty()
    if to_terminal and format == "zip":
        raise BadInput("A zip cannot be shown in a terminal. Name a file with -o.")
    chosen = parse_filters(filters)
    if calls and not (chosen and chosen.params().keys() - {"in"} == {"run"}):
        raise BadInput("--calls lists the calls of one run, so it takes --run and no other filter.")
    result, what = exporting.ExportResult(), Selected()
    with context.open_source(reference) as source:
        check_not_input(output, [reference, *(each.location for each in source.caches)])
        cache = context.only_cache(source)
        if calls:
            record = cache.runs.find_record(filters["run"], requests=not no_prompts, complete=True)
            chunks = call_rows.export(cache.store, record, format, prompts=not no_prompts, allows_secrets=allow_secrets)
        else:
            what = cache.select(chosen, prompts=not no_prompts)
            what.allows_secrets = allow_secrets
            chunks = exporting.export(cache.store, what, format, result)
        gaps = list(publishing.gaps(cache.store, what.run.record)) if what.run else []
        if to_terminal:
            for chunk in chunks:
                terminal.say(chunk.decode("utf-8-sig").rstrip("\r\n"))
        elif output is None or output == "-":
            sys.stdout.buffer.writelines(chunks)
        else:
            write_file(output, chunks)
            if calls:
                terminal.note(f"Wrote the calls of the run {record.header.label} to {output}.")
    for gap in result.unread:
        terminal.note(f"Entries may be missing: {gap}")
    for note in result.notes:
        terminal.note(note)
    if count := result.left_out.pop("secret", 0):
        terminal.note(f"Left out {counted(count)} with a secret in the reply. `cacheapp audit` lists them.")
    if skipped := result.left_out:
        reasons = ", ".join(f"{count:,} {code}" for code, count in skipped.most_common())
        terminal.note(f"Left out {counted(skipped.total())} that cannot be decoded: {reasons}.")
    if what.keys is not None and not result.written:
        terminal.note("No entry matches.")
    path = output if output not in (None, "-") and os.path.isfile(output or "") else None
    if result.digest and path:
        if what.run:
            publishing.check_zip(path, what.run.record.header)
        terminal.say(f"Wrote {counted(result.written)} to {path}, with the digest {result.digest}")
        terminal.say(f"To check it: cacheapp audit {shlex.quote(path)} --expect {result.digest}")
    if what.run and format != "csv":
        _tell_how_to_replay(what.run, gaps, format, path)


def _tell_how_to_replay(run: RunReplies, gaps: list[str], format: str, path: str | None) -> None:
    header = run.record.header
    if path and (line := publishing.replay_line(header, path) if format == "zip" else header.offline_command(path)):
        terminal.say(f"To replay it: {line}")
    for gap in gaps:
        terminal.note(gap)
    if format != "zip" and len({call.ref for call in run.calls}) > len({call.key for call in run.calls}):
        terminal.note("The run got two replies to one request, and this file replays only the first. A zip has both.")


@click.command("import")
@click.argument("source_reference", metavar="SOURCE")
@click.argument("reference", metavar="CACHE")
@json_option
def import_entries(source_reference: str, reference: str, as_json: bool) -> None:
    """Copy into CACHE the entries of SOURCE that have no danger or warning.

    SOURCE is a cache, an archive, or JSON Lines or a JSON array, which may be packed. On a conflict the existing
    entry stays.
    """
    cache, named = context.open_cache(reference, "write"), context.named(source_reference)
    with terminal.progress("Importing") as progress:
        imported = cache.import_from(named.path if named else source_reference, source_reference, progress, _of_trusted)
    report_import(imported, "Imported", as_json)
    malformed = (skip for skip in imported.skipped if skip.reason == "invalid")
    if first_bad := next(malformed, None):
        count = counted(1 + sum(1 for _ in malformed), "line")
        raise BadInput(
            f"{source_reference} has {count} that cannot be read. See {first_bad.where}: {first_bad.message}"
        )


def _of_trusted(source: Source) -> Selected:
    (cache := context.only_cache(source)).require_trusted()
    return cache.select()


def report_import(imported: importing.Imported, verb: str, as_json: bool) -> None:
    if as_json:
        terminal.as_json(imported.to_json())
        return
    terminal.say(imported.describe(verb))
    for skip in imported.skipped:
        result(styled(f"  {skip.where}: "), styled(skip.reason, "yellow"), styled(f": {skip.message}"))


@click.command()
@click.argument("a")
@click.argument("b")
@json_option
def diff(a: str, b: str, as_json: bool) -> None:
    """Compare two caches reply by reply. Exit 1 if they differ, or if one cannot be read in full."""
    with ExitStack() as stack:
        sources = [stack.enter_context(context.open_source(reference)) for reference in (a, b)]
        readers = [stack.enter_context(source.only_cache().reader()) for source in sources]
        with terminal.progress("Comparing") as progress:
            comparison = compare.compare(readers[0], readers[1], progress)
        if as_json:
            terminal.as_json(asdict(comparison))
        else:
            _print(comparison, (a, b), readers)
    if not comparison.identical:
        raise click.exceptions.Exit(1)


def _print(comparison: compare.Comparison, names: tuple[str, str], readers: list[Reader]) -> None:
    only = [(f"Only in {names[0]}", comparison.only_a), (f"Only in {names[1]}", comparison.only_b)]
    parts = [*only, ("The same in both", comparison.same), ("Different replies", comparison.different)]
    terminal.facts([(label, f"{len(keys):,}") for label, keys in parts])
    for gap in comparison.unread:
        result(styled(gap, "yellow"))
    for key in comparison.different[:_SHOWN]:
        result()
        result(styled(key, bold=True))
        sides = compare.marked(*compare.differing_texts(readers[0], readers[1], key))
        for label, pieces, colour, mark in zip("AB", sides, ("red", "green"), ("[-{}-]", "{{+{}+}}"), strict=True):
            marked = (styled(mark.format(text), colour) if changed else styled(text) for text, changed in pieces)
            result(styled(f"  {label}: ", dim=True), *marked)
    for label, keys in only:
        if keys:
            result()
            result(styled(f"{label}:", bold=True))
            for key in keys[:_SHOWN]:
                terminal.say(f"  {key}")
    if any(len(keys) > _SHOWN for keys in (comparison.different, comparison.only_a, comparison.only_b)):
        result()
        terminal.say(f"The first {_SHOWN} of each are shown. --json lists every key.")
