"""Tells the calls whose replies are random samples."""

from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Api

_SETTINGS = (
    *("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig"),
    *("options", "parameters", "sampling_params", "completion_args"),
)
_READS_ONLY = ("embed", "tokens", "rerank", "moderation", "ocr", "transcription", "scores", "tokenize")


def is_sampled(api: Api, body: Node) -> bool:
    """A temperature that is not given is the provider's, which is seldom 0."""
    if any(word in api.name for word in _READS_ONLY):
        return False
    fields = body.mapping
    for settings in [fields, *(fields[name] for name in _SETTINGS if isinstance(fields.get(name), dict))]:
        seed = settings.get("seed", settings.get("random_seed"))
        # Servers of open models take -1 for a random seed.
        if settings.get("temperature") == 0 or settings.get("do_sample") is False or seed not in (None, -1):
            return False
    return True
