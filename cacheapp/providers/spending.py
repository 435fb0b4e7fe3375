"""What a cache has saved and what its replies have cost, added up for people."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from cacheapp.core import wording
from cacheapp.core.counts import BilledTokens, PriceTier
from cacheapp.core.jsontypes import about
from cacheapp.providers.prices import NO_PRICES, OwnPrice, cost_of_tokens, is_priced

LIST_PRICES, WITH_OWN_PRICES = "list prices", "list prices and an admin's"


@dataclass(frozen=True, slots=True)
class ModelSaving:
    model: str
    hits: int
    tokens: int
    dollars: Decimal | None
    """None if the model's price is unknown."""


@dataclass(frozen=True, slots=True)
class Savings:
    models: list[ModelSaving]
    unattributed_hits: int
    """Hits whose tokens are not known: those that R reports, and those on entries with no usage."""
    basis: str = LIST_PRICES

    @property
    def tokens(self) -> int | None:
        return sum(each.tokens for each in self.models) if self.models else None

    @property
    def dollars(self) -> Decimal | None:
        known = [each.dollars for each in self.models if each.dollars is not None]
        return sum(known, Decimal()) if known else None

    @property
    def unpriced_models(self) -> int:
        return sum(each.dollars is None for each in self.models)

    @property
    def partial(self) -> bool:
        return bool(self.unpriced_models or self.unattributed_hits)


@dataclass(frozen=True, slots=True)
class Spend:
    """What some calls cost. Of `day`, `token` and `model`, those that they are not grouped by are blank."""

    day: str
    token: Annotated[str, about("Blank for programs that use the cache's folder, which need no token.")]
    model: str
    calls: int
    tokens: int
    dollars: Annotated[float, about("Without the unpriced calls.")]
    unpriced: Annotated[int, about("Calls with no known price, or no token counts.")]

    @property
    def amount(self) -> str:
        if self.unpriced == self.calls:
            return "unknown"
        return f"{'at least ' * bool(self.unpriced)}{wording.dollars(self.dollars)}"


def priced_spend(
    rows: Iterable[tuple[str, str, str, BilledTokens]], own: Mapping[str, OwnPrice] = NO_PRICES
) -> list[Spend]:
    """Price each day's, token's and price tier's calls."""
    found = []
    for day, token, name, each in rows:
        dollars = cost_of_tokens(price_tier := PriceTier.parse(name), each, own)
        figures = each.hits, each.input + each.output, float(dollars or 0), each.hits * (dollars is None)
        found.append(Spend(day, token, price_tier.model, *figures))
    return spend_by(found, "day", "token", "model")


def spend_by(rows: Iterable[Spend], *names: str) -> list[Spend]:
    """Add up rows by some of `day`, `token` and `model`. The latest day comes first, and then the largest amount."""
    groups: dict[tuple[str, ...], list[Spend]] = {}
    for row in rows:
        group = tuple(getattr(row, name) if name in names else "" for name in ("day", "token", "model"))
        groups.setdefault(group, []).append(row)
    totals = [
        Spend(
            day,
            token,
            model,
            calls=sum(row.calls for row in alike),
            tokens=sum(row.tokens for row in alike),
            dollars=round(sum(row.dollars for row in alike), 10),
            unpriced=sum(row.unpriced for row in alike),
        )
        for (day, token, model), alike in groups.items()
    ]
    return sorted(totals, key=lambda row: (row.day, row.dollars, row.calls), reverse=True)


def priced_savings(saved: Mapping[str, BilledTokens], hits: int, own: Mapping[str, OwnPrice] = NO_PRICES) -> Savings:
    """Price what each model was spared. `hits` counts those with unknown tokens too."""
    rows: dict[tuple[str, bool], ModelSaving] = {}
    for name, each in saved.items():
        if each.hits:
            price_tier = PriceTier.parse(name)
            dollars = cost_of_tokens(price_tier, each, own)
            # A model that has a price on one host and none on another gets a row for each.
            row = rows.get((price_tier.model, dollars is None)) or ModelSaving(price_tier.model, 0, 0, None)
            total = None if dollars is None else dollars + (row.dollars or 0)
            tokens = row.tokens + each.input + each.output
            rows[price_tier.model, dollars is None] = ModelSaving(price_tier.model, row.hits + each.hits, tokens, total)
    models = sorted(rows.values(), key=lambda each: (each.dollars or 0, each.tokens), reverse=True)
    is_own = any(tier.model in own and not is_priced(tier) for tier in map(PriceTier.parse, saved))
    basis = WITH_OWN_PRICES if is_own else LIST_PRICES
    return Savings(models, max(0, hits - sum(each.hits for each in models)), basis)
