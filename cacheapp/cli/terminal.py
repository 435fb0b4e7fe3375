"""Everything that a command prints or writes. No text from a cache reaches a terminal as a control character."""

import io
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.progress import Progress
from cacheapp.core.wording import printable
from cacheapp.stores import locations
from cacheapp.system import os_errors, writing

_PLAIN_PROGRESS_SECONDS = 5


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """Escape and colour text for `result`. The styles are dropped when the output is not a terminal."""
    return click.style(printable(text), fg=colour, bold=bold or None, dim=dim or None)


def result(*pieces: str) -> None:
    """Print `styled` pieces as a line of standard output."""
    click.echo("".join(pieces))


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def as_json(value: object) -> None:
    if isinstance(value, dict):
        sys.stdout.writelines(jsontext.pieces(value))
    else:
        click.echo(json.dumps(value, indent=2))


def facts(pairs: Sequence[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in pairs) + 2
    for label, text in pairs:
        result(styled(label.ljust(width), dim=True), styled(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. It is never cut or wrapped to fit, so that a name or a path can be copied whole."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=10_000)
    with console.capture() as captured:
        console.print(grid)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def confirm(question: str, otherwise: str = "Nothing was removed", status: int = 1) -> None:
    """Goes on only after a yes."""
    click.echo(f"{printable(question)} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        click.echo(err=True)
    if not answer:
        raise BadInput(f"{otherwise}, because nobody answered. Pass --yes to go on without asking.")
    if answer.strip().lower() not in ("y", "yes"):
        note(f"{otherwise}.")
        raise click.exceptions.Exit(status)


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """Show progress: a bar on a terminal, or in a log a line every few seconds."""
    if not sys.stderr.isatty():
        yield plain_progress(label)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    title = bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(printable(label), total=None)
        yield lambda done, total: display.update(task, completed=done, total=total or None)


def plain_progress(label: str, every: float = _PLAIN_PROGRESS_SECONDS) -> Progress:
    next_line = time.monotonic() + every

    def report(done: int, total: int) -> None:
        nonlocal next_line
        if time.monotonic() >= next_line:
            next_line = time.monotonic() + every
            note(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

    return report


def check_not_input(path: str | None, inputs: Iterable[str | None]) -> None:
    """Refuse to write over a file that the command reads."""
    if path is None or not os.path.isfile(target := locations.resolve(path)):
        return
    for each in map(locations.resolve, filter(None, inputs)):
        if os.path.isfile(each) and os.path.samefile(each, target):
            raise BadInput(f"{path} is what this command reads, and would be lost. Name another file to write.")


def write_file(path: str, chunks: Iterable[bytes]) -> None:
    """Write a file atomically. A failure half-way leaves any earlier file of that name as it was."""
    target = locations.resolve(path)
    with os_errors.translated(f"write {path}"):
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe, such as /dev/stdout, must be written to and not replaced.
            with open(path, "wb") as stream:
                stream.writelines(chunks)
            return
        with writing.staged(target, chunks) as staged:
            writing.when_not_in_use(os.replace, staged, target)
