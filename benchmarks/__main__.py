"""`python -m benchmarks` prints a Markdown table, and exits 1 if a target is missed."""

import importlib
import tempfile
from pathlib import Path

import click

from benchmarks.measure import Bench

USUAL = ("first_ask", "run", "why", "sync", "rest", "proxy", "crowds", "serving", "auditing", "client", "tools")
LARGE = ("scale", "scale_serving", "scale_memory")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*USUAL, *LARGE, "nodes"]))
@click.option("--entries", default=100_000, type=click.IntRange(min=5_000), show_default=True)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the caches, their indexes and LiteLLM here.")
def main(parts, entries, keep):
    """Measure PARTS, or all but `nodes`, in a temporary folder. The `scale` parts use ten times ENTRIES."""
    met = True
    with tempfile.TemporaryDirectory(prefix="cacheapp-bench-") as folder:
        bench = Bench(entries, Path(folder), (keep or Path(folder)).resolve())
        click.echo("| Work | Measured | Baseline | Ratio | Target |\n|---|---|---|---|---|")
        for name in parts or USUAL + LARGE:
            for figure in importlib.import_module(f"benchmarks.{name}").measure(bench):
                click.echo(figure.row())
                met &= figure.met
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
