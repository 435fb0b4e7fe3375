"""The prices that an admin sets for models with no list price."""

from cacheapp.core import wording
from cacheapp.core.counts import UNREPORTED, PriceTier
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.jsontypes import MAX_LABEL
from cacheapp.core.wording import printable
from cacheapp.providers import prices
from cacheapp.providers.prices import OwnPrice
from cacheapp.server.auth import log
from cacheapp.server.auth.access import OWNER, Actor
from cacheapp.server.models import Group, ModelPrice, SavedTokens, SpentTokens


def listed() -> dict[str, OwnPrice]:
    rows = ModelPrice.objects.order_by("model").values_list("model", *OwnPrice._fields)
    return {model: OwnPrice(*numbers) for model, *numbers in rows}


def why_unused(model: str) -> str:
    """Why a price for this model has no effect at present. Blank if it has one."""
    tables = (table.objects.filter(model__startswith=model) for table in (SavedTokens, SpentTokens))
    names = {name for rows in tables for name in rows.values_list("model", flat=True).distinct()}
    tiers = [tier for tier in map(PriceTier.parse, names) if tier.model == model and tier.band != UNREPORTED]
    if all(map(prices.is_priced, tiers or [PriceTier(model)])):
        return "It has no effect where the model has a list price or its provider reports the cost, as is so here."
    if not (tiers or Group.objects.filter(model=model).exists()):
        return "No registered cache holds a reply of a model with exactly this name yet, so check its spelling."
    return ""


def set_price(actor: Actor, model: str, input: str, output: str, cached_input: str = "") -> OwnPrice:
    """The amounts are as they were typed. Cached input costs what input does, unless it is given."""
    actor.require(OWNER)
    if not 0 < len(model) <= MAX_LABEL:
        raise BadInput(f"A model's name has 1 to {MAX_LABEL} characters.")
    price = OwnPrice(*(wording.parse_dollars(each, "0.15") for each in (input, cached_input.strip() or input, output)))
    ModelPrice.objects.update_or_create(model=model, defaults=price._asdict())
    log.record(
        actor,
        "set a price",
        detail=f"{printable(model)}: {wording.price(price.input)} in, {wording.price(price.output)} out",
    )
    return price


def remove(actor: Actor, model: str) -> None:
    actor.require(OWNER)
    if not ModelPrice.objects.filter(model=model).delete()[0]:
        raise NotFound(f"No price is set for {model!r:.80}.")
    log.record(actor, "removed a price", detail=printable(model))
