"""Each call is priced from its own host and usage. List prices change, so these compare them and fix none."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import TieredPrices

from cacheapp import providers
from cacheapp.core.counts import Counts
from cacheapp.core.reply import Entry, Reply, Usage
from cacheapp.providers import prices, spending
from tests.support import replies
from tests.support.samples import key

CLAUDE = "api.anthropic.com", "claude-sonnet-4-5"


def usage(tokens_in, tokens_out=0):
    return Usage(tokens_in, tokens_out, None, None, "reported")


def usage_of(api, body, **fields):
    return providers.read(replies.raw(api, {**body, "usage": fields})).usage


@pytest.mark.parametrize(
    ("host", "model"),
    [
        ("api.openai.com", "text-embedding-3-small"),
        ("api.groq.com", "llama-3.3-70b-versatile"),
        ("api.together.xyz", "meta-llama/Llama-3-8b-chat-hf"),
        ("openrouter.ai", "meta-llama/llama-3.3-70b-instruct"),
        ("gateway.example", "gpt-4o-mini"),
        (None, "gpt-4o-mini"),
    ],
)
def test_a_hosted_model_has_a_price(host, model):
    assert prices.cost(host, model, usage(1000)) > 0


def test_a_local_model_has_none_until_an_admin_sets_one_and_a_free_one_costs_nothing():
    assert [prices.cost(host, "deepseek-r1:8b", usage(1000)) for host in ("localhost:11434", None)] == [None, None]
    for model in ("gemini-2.5-pro:7b", "claude-3-opus-distill-llama"):
        assert prices.cost("localhost:11434", model, usage(1000)) is None
    own = {"deepseek-r1:8b": prices.OwnPrice(2, 1, 4)}
    assert prices.cost("localhost:11434", "deepseek-r1:8b", usage(1000, 500), own) == Decimal("0.004")
    assert prices.cost("openrouter.ai", "deepseek/deepseek-r1:free", usage(1000)) == 0


@pytest.mark.parametrize("reported", [{"cost": 0.25}, {"cost": {"total_cost": 0.25}}, {"cost_in_usd_ticks": 25e8}])
def test_a_reported_cost_is_preferred(reported):
    used = usage_of("chat", replies.chat("Hi."), prompt_tokens=1, completion_tokens=1, **reported)
    assert prices.cost("openrouter.ai", "openai/gpt-4o", used) == Decimal("0.25")


@pytest.mark.parametrize(("completion", "total"), [(5, 115), (105, 115)], ids=["xAI", "OpenAI"])
def test_reasoning_tokens_count_once(completion, total):
    details = {"completion_tokens_details": {"reasoning_tokens": 100}, "total_tokens": total}
    assert (
        usage_of("chat", replies.chat("Hi."), prompt_tokens=10, completion_tokens=completion, **details).output == 105
    )


def test_anthropics_cache_writes_cost_more_than_input_and_its_reads_less():
    def cost(**tokens):
        return prices.cost(
            *CLAUDE, usage_of("anthropic", replies.anthropic("Hi."), **{"input_tokens": 0} | tokens, output_tokens=0)
        )

    assert cost(cache_read_input_tokens=1000) < cost(input_tokens=1000) < cost(cache_creation_input_tokens=1000)


def test_the_rate_for_a_long_prompt_goes_by_each_call():
    host, listed = "api.openai.com", next(each for each in get_snapshot().providers if each.id == "openai").models
    model = next(each.id for each in listed if isinstance(each.get_prices(datetime.now(UTC)).input_mtok, TieredPrices))
    counts, calls = Counts(), [usage(300_000), usage(1000), usage(1000)]
    for each in calls:
        counts.count_lookup(Entry(key(1), Reply("Hi.", model, "stop", each), created=0), host)
    assert prices.cost(host, model, calls[0]) > 300 * prices.cost(host, model, calls[1])
    assert spending.priced_savings(counts.saved, 3).dollars == sum(prices.cost(host, model, each) for each in calls)


def cost_of(host, model, api, body):
    return prices.cost(host, model, providers.read(replies.raw(api, body)).usage)


def test_images_and_audio_cost_more_than_as_many_tokens_of_text():
    counts = {"promptTokenCount": 10, "candidatesTokenCount": 1290}
    drawn = counts | {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}]}
    gemini = "generativelanguage.googleapis.com", "gemini-2.5-flash-image", "gemini"
    text, image = (cost_of(*gemini, {**replies.gemini("A"), "usageMetadata": each}) for each in (counts, drawn))
    assert image > 10 * text
    counts = {"prompt_tokens": 1000, "completion_tokens": 1000}
    spoken = counts | {f"{side}_tokens_details": {"audio_tokens": 1000} for side in ("prompt", "completion")}
    audio = "api.openai.com", "gpt-audio", "chat"
    text, speech = (cost_of(*audio, {**replies.chat("A"), "usage": each}) for each in (counts, spoken))
    assert speech > 6 * text


def test_web_searches_are_priced():
    counts = {"input_tokens": 1000, "output_tokens": 1000}
    searching = counts | {"server_tool_use": {"web_search_requests": 5}}
    plain, searched = (
        cost_of(*CLAUDE, "anthropic", {**replies.anthropic("A"), "usage": each}) for each in (counts, searching)
    )
    assert searched - plain == Decimal("0.05")


def test_flex_and_batch_cost_half_and_priority_double():
    gpt = "api.openai.com", "gpt-5"
    usual, flex, priority = (
        cost_of(*gpt, "chat", {**replies.chat("A"), "service_tier": each}) for each in ("default", "flex", "priority")
    )
    row = {"custom_id": "a", "response": {"status_code": 200, "body": {**replies.chat("A"), "model": "gpt-5"}}}
    assert (flex, priority, cost_of(*gpt, "job-results", row)) == (usual / 2, usual * 2, usual / 2)
