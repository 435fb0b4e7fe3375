"""What calls cost: as their provider reported, or else offline at their host's list price of today."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from decimal import Decimal
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from cacheapp.core.counts import PAID, UNREPORTED, BilledTokens, PriceTier
from cacheapp.core.reply import Usage

_SAME_HOSTS = {"api.together.ai": "api.together.xyz", "codestral.mistral.ai": "api.mistral.ai"}
# Nobody runs these on a machine of their own, so any other host is a gateway to their maker.
_ONLY_FROM = {
    "openai": r"gpt-[3-9]|gpt-image|o\d(-|$)|chatgpt|text-embedding-(3|ada)",
    "anthropic": "claude-",
    "google": "gemini-",
}
_LOCAL_NAME = re.compile(r"(?i):(?!\d+$)|\.gguf$|distill|^(ollama|hosted_vllm|lm_studio)").search


class OwnPrice(NamedTuple):
    """What an admin says a model with no list price costs, in dollars for a million tokens."""

    input: float
    cached_input: float
    output: float


NO_PRICES: Mapping[str, OwnPrice] = MappingProxyType({})


_Rates = dict[str, Decimal]
"""Dollars for one token, or one search, by its counter."""

# For each kind of token within the input or the output, what genai-prices calls it.
_INPUT_KINDS = {
    "cached_input": ("cache_read_tokens",),
    "cache_write_1h": ("cache_write_tokens", "cache_write_1h_tokens"),
    "cache_write": ("cache_write_tokens",),
    "input_audio": ("input_audio_tokens",),
    "input_image": ("input_image_tokens",),
}
_OUTPUT_KINDS = {"output_audio": ("output_audio_tokens",), "output_image": ("output_image_tokens",)}


def is_priced(price_tier: PriceTier) -> bool:
    """Whether its cost is known without an admin's price."""
    return price_tier.band == PAID or _rates(price_tier) is not None


def cost(host: str | None, model: str, usage: Usage, own: Mapping[str, OwnPrice] = NO_PRICES) -> Decimal | None:
    """What one call costs. None if that is not known."""
    return (
        None
        if usage.total is None
        else cost_of_tokens(PriceTier.of(model, host, usage), BilledTokens().count(usage), own)
    )


def preload() -> None:
    """Load the price list, which takes half a second."""
    _rates(PriceTier("gpt-4o"))


def cost_of_tokens(price_tier: PriceTier, tokens: BilledTokens, own: Mapping[str, OwnPrice]) -> Decimal | None:
    """What the calls of one price tier cost together. None if that is not known."""
    if price_tier.band == PAID:
        return Decimal(tokens.nanodollars) / 10**9
    if price_tier.band == UNREPORTED:
        return None
    rates = _rates(price_tier)
    if rates is None and (price := own.get(price_tier.model)):
        rates = {name: Decimal(str(each)) / 10**6 for name, each in price._asdict().items()}
    if rates is None:
        return None
    counts = asdict(tokens) | {"cache_write": max(0, tokens.cache_write - tokens.cache_write_1h)}
    dollars = tokens.web_searches * rates.get("web_searches", Decimal())
    for side, kinds in (("input", _INPUT_KINDS), ("output", _OUTPUT_KINDS)):
        left = counts[side]
        for kind in kinds:
            count = min(counts[kind], left)
            dollars, left = dollars + count * rates.get(kind, rates[side]), left - count
        dollars += left * rates[side]
    return dollars


@lru_cache(maxsize=4096)
def _rates(price_tier: PriceTier) -> _Rates | None:
    if price_tier.model.endswith(":free"):
        return {"input": Decimal(), "output": Decimal()}
    for name, where in _places(price_tier.host, price_tier.model):
        with suppress(LookupError, ValueError):
            return _listed_rates(name, where, price_tier.prompt_tokens, price_tier.service_tier)
    return None


def _listed_rates(model: str, where: dict[str, Any], length: int, tier: str) -> _Rates:
    """Each rate is found from a call whose tokens are all of one kind."""
    from genai_prices import Usage, calc_price  # Large, and needed only when money is shown.

    context = {"processing": tier} if tier == "batch" else {"service_tier": tier, "speed": tier}

    def priced(names: Iterable[str] = (), count: int = 1) -> Any:
        usage = Usage(input_tokens=length, output_tokens=1, **dict.fromkeys(names, count))
        return calc_price(usage, model, price_context=context, **where)

    plain = priced()
    return {
        "input": plain.input_price / length,
        "output": plain.output_price,
        "web_searches": priced(["web_searches"]).total_price - plain.total_price,
        **{kind: priced(names, length).input_price / length for kind, names in _INPUT_KINDS.items()},
        **{kind: priced(names).output_price for kind, names in _OUTPUT_KINDS.items()},
    }


def _places(host: str, model: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where to look for a price: at the call's own host, and only if that says nothing, by the model's name."""
    from genai_prices.data_snapshot import get_snapshot

    url = f"https://{_SAME_HOSTS.get(host, host)}/"
    if host and any(re.match(each.api_pattern, url) for each in get_snapshot().providers):
        yield model, {"provider_api_url": url}
        return
    # Routers and libraries write the provider in front, as in openai/gpt-4o.
    provider, _, bare = model.partition("/") if "/" in model else ("", "", model)
    if _LOCAL_NAME(model):
        return
    if vendor := next((name for name, pattern in _ONLY_FROM.items() if re.match(pattern, bare)), None):
        yield bare, {"provider_id": vendor}
    elif not host:
        yield (bare, {"provider_id": provider}) if provider else (model, {})
        yield model, {}
