"""`cacheapp verify`."""

import random
from dataclasses import asdict

import click

from cacheapp.cli import context, terminal
from cacheapp.cli.options import DOLLARS, cache_argument, json_option, yes_option
from cacheapp.cli.terminal import result, styled
from cacheapp.core.errors import BadInput
from cacheapp.core.wording import dollars, price
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.providers import hosts
from cacheapp.server import registrations
from cacheapp.transfer import compare
from cacheapp.verify import plan as planning
from cacheapp.verify.asking import Asker
from cacheapp.verify.destinations import Destination
from cacheapp.verify.plan import MOST_SAMPLED, SAMPLE, Plan
from cacheapp.verify.result import CAVEAT, Result, judge
from cacheapp.verify.statistic import FEWEST

_STATUSES = {"consistent": 0, "differs": 1, "too-few": 2}
_COLOURS = {"consistent": "green", "differs": "red", "too-few": "yellow"}
_INTERRUPTED, _SHOWN_ENTRIES = 130, 3


@click.command()
@cache_argument
@click.option("--run", metavar="RUN", help="Check only the replies that this run got.")
@click.option("--base-url", metavar="URL", help="Where to ask. By default each request's own well-known provider.")
@click.option("--key-env", metavar="NAME", help="The environment variable that holds the key.")
@click.option(
    "--sample",
    type=click.IntRange(1, MOST_SAMPLED),
    metavar="N",
    default=SAMPLE,
    help=f"How many requests. By default {SAMPLE}.",
)
@click.option("--max-spend", type=DOLLARS, metavar="DOLLARS", help="Stop once the check has cost this.")
@yes_option
@json_option
def verify(
    reference: str,
    run: str | None,
    base_url: str | None,
    key_env: str | None,
    sample: int,
    max_spend: float | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Check a sample of a cache's replies against the model.

    It asks their requests again, and tests whether the stored replies stand out from the new ones. CACHE may also be
    a zip. Nothing is changed. Exit 0 if they are consistent, 1 if they differ, and 2 if too few can be checked.
    """
    destination = Destination(None if base_url is None else hosts.checked_base_url(base_url), key_env)
    with context.open_source(reference) as source, terminal.progress("Drawing the sample") as progress:
        cache = context.only_cache(source)
        record = None if run is None else cache.runs.find_record(run)
        plan = planning.make(cache.store.require("list"), destination, random.SystemRandom(), sample, record, progress)
    budget = LocalBudget(max_spend, None, registrations.own_prices())
    asker, status, has_enough = Asker(plan, budget), None, len(plan.questions) >= FEWEST
    if has_enough:
        _confirm(plan, budget, yes=yes)
        try:
            with terminal.progress("Asking") as progress:
                asker.ask(progress)
        except KeyboardInterrupt:
            asker.stopped, status = "The check was interrupted.", _INTERRUPTED
    found = judge(plan, asker.answers if has_enough else [], asker.stopped)
    if as_json:
        terminal.as_json(asdict(found) | {"meaning": found.meaning, "caveat": CAVEAT, "spent": round(budget.spent, 10)})
    else:
        _print(found, budget)
    raise click.exceptions.Exit(status or _STATUSES[found.verdict])


def _confirm(plan: Plan, budget: LocalBudget, *, yes: bool) -> None:
    terminal.note(plan.describe(budget.own_prices()))
    cost = plan.cost(budget.own_prices())
    if budget.max_spend is not None and cost.unpriced:
        raise BadInput("--max-spend cannot hold for a model with no known price. `cacheapp price` sets one.")
    if budget.max_spend is not None and cost.likely > budget.max_spend:
        raise BadInput(f"That is more than --max-spend {price(budget.max_spend)}. Raise it, or lower --sample.")
    if not yes:
        terminal.confirm("Go on?", "Nothing was asked", _STATUSES["too-few"])


def _print(found: Result, budget: LocalBudget) -> None:
    result(styled(f"Verdict: {found.verdict}", _COLOURS[found.verdict], bold=True), styled(f". {found.meaning}"))
    for line in [*[CAVEAT] * (found.p is not None), *found.notes, *(f"Skipped {skip}" for skip in found.skips)]:
        terminal.say(line)
    if budget.spent:
        terminal.say(f"The check cost {'at most about ' * bool(budget.estimated)}{dollars(budget.spent)}.")
    if found.verdict == "differs":
        for each in found.entries[:_SHOWN_ENTRIES]:
            result()
            result(styled(each.key, dim=True))
            texts = [("Asked", each.question), ("Stored", each.stored), *(("New", text) for text in each.new)]
            terminal.facts([(label, compare.preview(text)) for label, text in texts])
        result()
        terminal.say("These are the least likely. --json lists all that were checked.")
