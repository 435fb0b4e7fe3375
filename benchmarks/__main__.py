"""`python -m benchmarks` prints a Markdown table, and exits 1 if a target is missed."""

import tempfile
from pathlib import Path

import click

from benchmarks import auditing, client, proxy, rest, run, scale, scale_serving, serving, sync, tools, why
from benchmarks.measure import Bench

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (run, why, sync, rest, proxy, serving, auditing, client, tools, scale, scale_serving)
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--entries", default=100_000, type=click.IntRange(min=5_000), show_default=True)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the caches, their indexes and LiteLLM here.")
def main(parts, entries, keep):
    """Measure PARTS, or all of them, in a temporary folder. The two `scale` parts use ten times ENTRIES."""
    met = True
    with tempfile.TemporaryDirectory(prefix="cacheapp-bench-") as folder:
        bench = Bench(entries, Path(folder), (keep or Path(folder)).resolve())
        click.echo("| Work | Measured | Baseline | Ratio | Target |\n|---|---|---|---|---|")
        for name in parts or PARTS:
            for figure in PARTS[name].measure(bench):
                click.echo(figure.row())
                met &= figure.met
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
