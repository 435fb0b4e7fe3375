"""Tells the calls whose replies are random samples."""

from collections.abc import Mapping
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Api

_SETTINGS = (
    *("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig"),
    *("options", "parameters", "sampling_params", "completion_args"),
)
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
    for settings in settings_in(body):
        seed = settings.get("seed", settings.get("random_seed"))
        # Servers of open models take -1 for a random seed.
        if settings.get("temperature") == 0 or settings.get("do_sample") is False or seed not in (None, -1):
            return False
    return True
