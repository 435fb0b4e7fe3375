"""The keys of a request that arrives as JSON, under either scheme."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cacheapp.core.canonical import canonical_key
from cacheapp.core.errors import BadInput
from cacheapp.core.request import Request

SCHEMES = ("harnessr", "skill-bench")


@dataclass(frozen=True, slots=True)
class Keys:
    key: str
    legacy_key: str | None
    expect_json: bool = False


def keys_of(body: object, scheme: str = "harnessr") -> Keys:
    """A `scheme` field in the body overrides the argument."""
    if not isinstance(body, dict):
        raise BadInput("A request must be a JSON object.")
    given = dict(body)
    scheme = given.pop("scheme", None) or scheme
    if scheme == "harnessr":
        request = Request(**_arguments(Request, given))
        return Keys(request.key, request.legacy_key, request.schema is not None)
    if scheme == "skill-bench":
        return Keys(canonical_key(**_arguments(canonical_key, given)), None)
    raise BadInput(f"`scheme` must be {' or '.join(SCHEMES)}, not {scheme!r:.40}.")


def _arguments(function: Callable[..., object], given: dict[str, Any]) -> dict[str, Any]:
    """An unknown field is an error: ignoring it would give two requests one key."""
    parameters = inspect.signature(function).parameters
    if unknown := [name for name in given if name not in parameters]:
        raise BadInput(f"The key does not cover {unknown[0]!r:.40}. Its fields are {', '.join(parameters)}.")
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in given]:
        raise BadInput(f"The request lacks {', '.join(missing)}.")
    return given
