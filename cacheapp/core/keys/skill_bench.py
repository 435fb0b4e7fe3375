"""The key of the Ruby gem skill-bench, which covers every field of a message."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_JSON_DEPTH


def canonical_key(
    *,
    provider: str | None,
    model: str | None,
    system_prompt: str | None,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    temperature: float | None = None,
    provider_config: Mapping[str, Any] | None = None,
) -> str:
    """SHA-256 of the request as compact JSON with sorted keys. As in Ruby, 0 and 0.0 differ."""
    request = {
        "provider": provider,
        "model": model,
        "system_prompt": system_prompt,
        "messages": messages,
        "tools": tools,
        "temperature": temperature,
        "provider_config": {} if provider_config is None else provider_config,
    }
    try:
        return hashlib.sha256(_ruby_json(request, 0).encode()).hexdigest()
    except UnicodeEncodeError:
        raise BadInput("The request holds half of a surrogate pair, which is not Unicode.") from None


def _ruby_json(value: object, depth: int) -> str:
    if depth > MAX_JSON_DEPTH:
        raise BadInput(f"The request is nested past the limit of {MAX_JSON_DEPTH} levels.")
    if isinstance(value, Mapping):
        named = sorted(((str(name), item) for name, item in value.items()), key=lambda pair: pair[0])
        return "{" + ",".join(f"{_ruby_json(name, 0)}:{_ruby_json(item, depth + 1)}" for name, item in named) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_ruby_json(item, depth + 1) for item in value) + "]"
    if isinstance(value, float) and math.isfinite(value):
        # Ruby writes 1.0e-05 where Python writes 1e-05.
        digits, e, exponent = repr(float(value)).partition("e")
        return f"{digits if '.' in digits else digits + '.0'}{e}{exponent}"
    if value is None or isinstance(value, str | int):
        return json.dumps(value, ensure_ascii=False)
    raise BadInput(f"{value!r:.60} is not a JSON value, so it cannot be part of a key.")
