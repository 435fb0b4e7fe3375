"""What calls cost: as their provider reported, or else offline at their host's list price of today."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from cacheapp.core.counts import PAID, Saving, Tariff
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


_NO_PRICES: Mapping[str, OwnPrice] = MappingProxyType({})


class _Rates(NamedTuple):
    """Dollars for one token."""

    input: Decimal
    cached_input: Decimal
    cache_write: Decimal
    cache_write_1h: Decimal
    output: Decimal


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


def savings(saved: Mapping[str, Saving], hits: int, own: Mapping[str, OwnPrice] = _NO_PRICES) -> Savings:
    """Price what each model was spared. `hits` counts those with unknown tokens too."""
    rows: dict[tuple[str, bool], ModelSaving] = {}
    for name, each in saved.items():
        if each.hits:
            tariff = Tariff.parse(name)
            dollars = _dollars(tariff, each, own)
            # A model that has a price on one host and none on another gets a row for each.
            row = rows.get((tariff.model, dollars is None)) or ModelSaving(tariff.model, 0, 0, None)
            total = None if dollars is None else dollars + (row.dollars or 0)
            tokens = row.tokens + each.input + each.output
            rows[tariff.model, dollars is None] = ModelSaving(tariff.model, row.hits + each.hits, tokens, total)
    models = sorted(rows.values(), key=lambda each: (each.dollars or 0, each.tokens), reverse=True)
    return Savings(models, max(0, hits - sum(each.hits for each in models)))


def cost(host: str | None, model: str, usage: Usage, own: Mapping[str, OwnPrice] = _NO_PRICES) -> Decimal | None:
    """What one call costs. None if that is not known."""
    return None if usage.total is None else _dollars(Tariff.of(model, host, usage), Saving().count(usage), own)


def preload() -> None:
    """Load the price list, which takes half a second."""
    _rates("", "gpt-4o", 1)


def _dollars(tariff: Tariff, tokens: Saving, own: Mapping[str, OwnPrice]) -> Decimal | None:
    if tariff.band == PAID:
        return Decimal(tokens.nanodollars) / 10**9
    length = int(tariff.band[:12]) if tariff.band.isdecimal() else 1000
    rates = _rates(tariff.host, tariff.model, max(1, length))
    if rates is None and (price := own.get(tariff.model)):
        fresh, read, output = (Decimal(str(each)) / 10**6 for each in price)
        rates = _Rates(fresh, read, fresh, fresh, output)
    if rates is None:
        return None
    cached = min(tokens.cached_input, tokens.input)
    written = min(tokens.cache_write, tokens.input - cached)
    for_an_hour = min(tokens.cache_write_1h, written)
    counts = tokens.input - cached - written, cached, written - for_an_hour, for_an_hour, tokens.output
    return sum((count * rate for count, rate in zip(counts, rates, strict=True)), Decimal())


@lru_cache(maxsize=4096)
def _rates(host: str, model: str, prompt_tokens: int) -> _Rates | None:
    from genai_prices import Usage, calc_price  # Large, and needed only when money is shown.

    def priced(name: str, where: dict[str, Any], **kinds: int) -> Any:
        return calc_price(Usage(input_tokens=prompt_tokens, output_tokens=1, **kinds), name, **where)

    if model.endswith(":free"):
        return _Rates(*[Decimal()] * 5)
    all_of = {"cache_write_tokens": prompt_tokens}
    kinds = [{}, {"cache_read_tokens": prompt_tokens}, all_of, {**all_of, "cache_write_1h_tokens": prompt_tokens}]
    for name, where in _places(host, model):
        with suppress(LookupError, ValueError):
            found = [priced(name, where, **each) for each in kinds]
            return _Rates._make([*(each.input_price / prompt_tokens for each in found), found[0].output_price])
    return None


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
