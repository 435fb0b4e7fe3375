"""`cacheapp price`."""

import click

from cacheapp.cli import context, terminal
from cacheapp.core import wording
from cacheapp.core.errors import BadInput


@click.command()
@click.argument("model", required=False)
@click.option("--input", metavar="DOLLARS", help="For a million tokens, as are the next two.")
@click.option("--output", metavar="DOLLARS")
@click.option("--cached-input", metavar="DOLLARS", default="", help="By default, what input costs.")
@click.option("--none", "remove", is_flag=True, help="Remove the model's price.")
def price(model: str | None, input: str | None, output: str | None, cached_input: str, remove: bool) -> None:
    """Set the price of a model that has no list price, for savings, spending and budgets. Alone, list those set."""
    actor = context.start()
    from cacheapp.server import own_prices

    if model and remove and not (input or output or cached_input):
        own_prices.remove(actor, model)
    elif model and input and output and not remove:
        own_prices.set_price(actor, model, input, output, cached_input)
        if unused := own_prices.why_unused(model):
            terminal.note(unused)
    elif model or input or output or cached_input or remove:
        raise BadInput("Give a model, and either --input and --output, or --none.")
    if listed := own_prices.listed():
        rows = [(name, *map(wording.price, amounts)) for name, amounts in listed.items()]
        terminal.table(("Model", "Input", "Cached input", "Output"), rows)
    else:
        terminal.note("No price is set.")
