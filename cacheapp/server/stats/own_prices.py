"""The prices that an admin sets for models with no list price."""

from cacheapp.audit.hidden import printable
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.jsontypes import MAX_LABEL
from cacheapp.providers.prices import OwnPrice
from cacheapp.server.auth import log
from cacheapp.server.auth.access import OWNER, Actor
from cacheapp.server.models import ModelPrice


def listed() -> dict[str, OwnPrice]:
    rows = ModelPrice.objects.order_by("model").values_list("model", *OwnPrice._fields)
    return {model: OwnPrice(*numbers) for model, *numbers in rows}


def set_price(actor: Actor, model: str, input: str, output: str, cached_input: str = "") -> OwnPrice:
    """The amounts are as they were typed. Cached input costs what input does, unless it is given."""
    actor.require(OWNER)
    if not 0 < len(model) <= MAX_LABEL:
        raise BadInput(f"A model's name has 1 to {MAX_LABEL} characters.")
    price = OwnPrice(*map(_amount, (input, cached_input.strip() or input, output)))
    ModelPrice.objects.update_or_create(model=model, defaults=price._asdict())
    log.record(actor, "set a price", detail=f"{printable(model)}: ${price.input:g} in, ${price.output:g} out")
    return price


def remove(actor: Actor, model: str) -> None:
    actor.require(OWNER)
    if not ModelPrice.objects.filter(model=model).delete()[0]:
        raise NotFound(f"No price is set for {model!r:.80}.")
    log.record(actor, "removed a price", detail=printable(model))


def _amount(text: str) -> float:
    try:
        if 0 <= (amount := float(text.strip().removeprefix("$"))) <= 1e6:
            return amount
    except ValueError:
        pass
    raise BadInput(f"{text!r:.40} is not a price. Give the dollars for a million tokens, such as 0.15.")
