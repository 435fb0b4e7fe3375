"""The tokens and money that hits have saved, priced offline at today's list prices."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from cacheapp.core.counts import Saving
from cacheapp.core.reply import Usage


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


def savings(saved: Mapping[str, Saving], hits: int) -> Savings:
    """Price what each model was spared. `hits` counts those with unknown tokens too."""
    models = [
        ModelSaving(model, each.hits, each.input + each.output, _price(model, each))
        for model, each in saved.items()
        if each.hits
    ]
    models.sort(key=lambda each: (each.dollars or 0, each.tokens), reverse=True)
    return Savings(models, max(0, hits - sum(each.hits for each in models)))


def cost(host: str | None, model: str, usage: Usage) -> Decimal | None:
    """What one call costs at its host's list price. None if that is not known."""
    if usage.total is None:
        return None
    return _dollars(host, model, usage.input or 0, usage.input or 0, usage.cached_input or 0, usage.output or 0)


def preload() -> None:
    """Load the price list, which takes half a second."""
    _rates(None, "gpt-4o", 1)


def _price(model: str, saving: Saving) -> Decimal | None:
    """Prices rise for long prompts, so price a call of average length and scale that, not one huge call."""
    return _dollars(None, model, saving.input // saving.hits, saving.input, saving.cached_input, saving.output)


def _dollars(host: str | None, model: str, prompt_tokens: int, input: int, cached: int, output: int) -> Decimal | None:
    rates = _rates(host, model, max(1, -(-prompt_tokens // 1000)) * 1000)
    if rates is None:
        return None
    cached = min(cached, input)
    return (input - cached) * rates[0] + cached * rates[1] + output * rates[2]


@lru_cache(maxsize=1024)
def _rates(host: str | None, model: str, prompt_tokens: int) -> tuple[Decimal, Decimal, Decimal] | None:
    """Dollars for one token of input, of input from the provider's own cache, and of output."""
    from genai_prices import Usage, calc_price  # Large, and needed only when money is shown.

    # Routers and libraries write the provider in front, as in openai/gpt-4o.
    provider, _, bare = model.rpartition("/")
    guesses: list[tuple[str, dict[str, Any]]] = [(model, {"provider_api_url": f"https://{host}/"})] if host else []
    for name, where in [*guesses, (model, {}), *([(bare, {"provider_id": provider})] if provider else [])]:
        try:
            fresh = calc_price(Usage(input_tokens=prompt_tokens, output_tokens=1), name, **where)
            cached = calc_price(Usage(input_tokens=prompt_tokens, cache_read_tokens=prompt_tokens), name, **where)
        except (LookupError, ValueError):
            continue
        return fresh.input_price / prompt_tokens, cached.input_price / prompt_tokens, fresh.output_price
    return None
