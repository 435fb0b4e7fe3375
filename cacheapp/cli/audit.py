"""`cacheapp audit`."""

import os
from collections.abc import Sequence

import click

from cacheapp.audit import auditor, recording
from cacheapp.audit.drift import parse_digest
from cacheapp.audit.findings import DANGER, NOTE, SEVERITIES, WARNING, check_codes
from cacheapp.audit.report import Report
from cacheapp.cli import context, terminal
from cacheapp.cli.options import json_option
from cacheapp.cli.terminal import check_not_input, result, styled, write_file
from cacheapp.core import secrets
from cacheapp.stores import locations
from cacheapp.system import os_errors

_COLOURS = {"unsafe": "red", "review": "yellow", "clean": "green", DANGER: "red", WARNING: "yellow", NOTE: None}
_SHOWN_PER_KIND = {DANGER: 5, WARNING: 3, NOTE: 3}


@click.command()
@click.argument("reference", metavar="CACHE")
@json_option
@click.option("--html", "html_file", metavar="FILE", help="Also write the report as one self-contained page.")
@click.option("--expect", metavar="DIGEST", help="The digest that the cache's author published.")
@click.option("--recording", "recording_file", metavar="FILE", help="Check replies against a harnessr recording.")
@click.option("--ignore", multiple=True, metavar="CODE", help="List such findings as accepted. May be repeated.")
@click.option(
    "--fail-on", type=click.Choice(SEVERITIES), default=WARNING, show_default=True, help="Exit 1 at this severity."
)
def audit(
    reference: str,
    as_json: bool,
    html_file: str | None,
    expect: str | None,
    recording_file: str | None,
    ignore: Sequence[str],
    fail_on: str,
) -> None:
    """Check a cache without loading it. CACHE may also be a zip or tar archive. Nothing is changed."""
    codes, cache = check_codes(ignore), context.named(reference)
    digest = None if expect is None else parse_digest(expect)
    steps = None if recording_file is None else _read_recording(recording_file)
    if steps is None and cache:
        from cacheapp.server.recordings import steps as stored

        steps = [stored.from_row(row) for row in stored.attached(cache)] or None
    with context.open_source(reference) as source, terminal.progress("Auditing") as progress:
        check_not_input(html_file, [reference, *(each.location for each in source.caches), recording_file])
        report = auditor.audit(source, expect=digest, steps=steps, progress=progress)
    if cache:
        from cacheapp.server.background import audits

        report = audits.less_accepted(cache, report)
    if codes:
        report = report.accepting(lambda finding: finding.code in codes and not finding.is_wrong_digest)
    if html_file is not None:
        from cacheapp.cli import report_page

        # Only the last part of the path: the page is for sending on.
        name = secrets.mask(os.path.basename(os.path.abspath(reference)))
        write_file(html_file, [report_page.render(report, name).encode()])
    if as_json:
        terminal.as_json(report.to_json(iter))
    else:
        _print(report)
    if report.fails(fail_on):
        raise click.exceptions.Exit(1)


def _read_recording(path: str) -> list[recording.Step]:
    with os_errors.translated(f"read the recording {path}"), open(locations.resolve(path), "rb") as file:
        return recording.parse(file.read(recording.MAX_BYTES + 1), path)


def _print(report: Report) -> None:
    result(styled(f"Verdict: {report.verdict}", _COLOURS[report.verdict], bold=True), styled(f". {report.meaning}"))
    result()
    terminal.facts(report.facts())
    hidden = False
    for group in report.groups():
        severity = group.kind.severity
        result()
        result(styled(f"{severity}: {group.code} ({group.total:,})", _COLOURS[severity], bold=True))
        result(styled(f"  {group.kind.meaning}"))
        result(styled(f"  What to do: {group.kind.advice}"))
        most = 0 if group.code in ("legacy-key", "expired") else _SHOWN_PER_KIND[severity]
        for finding in group.findings[:most]:
            result(styled(f"    {finding.place}", dim=True))
            result(styled(f"      {finding.message}"))
        if most and group.total > most:
            result(styled(f"    and {group.total - most:,} more", dim=True))
            hidden = True
    if hidden:
        result()
        result(styled("--json lists every finding."))
