"""Tells the calls whose replies are random samples."""

from collections.abc import Mapping
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Api
from cacheapp.providers.state import plain_name

_SETTINGS = (
    *("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig"),
    *("options", "parameters", "sampling_params", "completion_args"),
)
_SHAPING = ("temperature", "top_k", "top_p", "typical_p")
_MAY_BE_STABILITY = ("bedrock-invoke", "images")
_NEARLY_GREEDY = {"temperature": 0.05, "topp": 0.01, "topk": 1}
_READS_ONLY = ("embed", "tokens", "rerank", "moderation", "ocr", "transcription", "scores", "tokenize")


def generates(api: Api) -> bool:
    return not any(word in api.name for word in _READS_ONLY)


def settings_in(body: Node) -> list[Mapping[str, Any]]:
    """The places in a request where an API may have its settings for sampling."""
    fields = body.mapping
    return [fields, *(fields[name] for name in _SETTINGS if isinstance(fields.get(name), dict))]


def is_sampled(api: Api, body: Node) -> bool:
    """A temperature that is not given is the provider's, which is seldom 0."""
    if not generates(api):
        return False
    # Servers of open models take -1 for a random seed, and Stability's models take 0.
    random_seeds = (None, -1, 0) if api.name in _MAY_BE_STABILITY else (None, -1)
    for settings in [body["options"].mapping] if api.name == "ollama" else settings_in(body):
        seed = settings.get("seed", settings.get("random_seed"))
        # TGI samples whenever a setting shapes the distribution, whatever `do_sample` says.
        is_greedy = settings.get("do_sample") is False and not any(map(settings.get, _SHAPING))
        if settings.get("temperature") == 0 or is_greedy or seed not in random_seeds:
            return False
    return True


def is_nearly_greedy(body: Node) -> bool:
    """Whether the settings leave a model next to no choice, though its temperature is not 0."""
    given = ((plain_name(name), value) for each in settings_in(body) for name, value in each.items())
    return any(type(value) in (int, float) and 0 < value <= _NEARLY_GREEDY.get(name, 0) for name, value in given)
