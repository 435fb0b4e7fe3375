"""`python -m benchmarks` prints a Markdown table, and exits 1 if a target is missed."""

import tempfile
from pathlib import Path

import click

from benchmarks import auditing, client, serving, tools
from benchmarks.generate import generate
from benchmarks.measure import Bench

PARTS = {"serving": serving, "auditing": auditing, "client": client, "tools": tools}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--entries", default=100_000, type=click.IntRange(min=5_000), show_default=True)
def main(parts, entries):
    """Measure PARTS, or all of them, on a generated cache in a temporary folder."""
    met = True
    with tempfile.TemporaryDirectory(prefix="cacheapp-bench-") as folder:
        bench = Bench(Path(folder, "cache"), entries, Path(folder))
        click.echo(f"Writing {entries:,} entries", err=True)
        generate(bench.root, entries)
        click.echo("| Work | Measured | Baseline | Ratio | Target |\n|---|---|---|---|---|")
        for name in parts or PARTS:
            for figure in PARTS[name].measure(bench):
                click.echo(figure.row())
                met &= figure.met
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
