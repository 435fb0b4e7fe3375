"""One HTTP request, and what its headers ask of the cache."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from cacheapp.core.errors import BadInput
from cacheapp.core.wire import MAX_INTEGER
from cacheapp.providers import requests
from cacheapp.providers.requests import CREDENTIAL_HEADERS, ModelRequest, Target

_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,10})\s*").fullmatch


@dataclass(frozen=True, slots=True)
class Asked:
    """`request` is None for what is not a model call in JSON."""

    request: ModelRequest | None
    api: str | None
    read: bool
    write: bool
    offline: bool
    credentials: frozenset[str]

    @property
    def bypass(self) -> str | None:
        """Why the cache has no part in this request."""
        if self.request is None:
            return "not-json" if self.api else "unknown-route"
        return "stateful" if self.request.stateful else None

    @property
    def key(self) -> str:
        return self.request.key if self.request else ""


def is_model_call(method: str, where: Target) -> bool:
    return method == "POST" and where.route is not None


def ask(method: str, where: Target, headers: Mapping[str, str], body: bytes, draw: int = 0) -> Asked:
    """`draw` is used unless a header gives one. Raises `BadInput` for a header that cannot be obeyed."""
    if (given := headers.get("cacheapp-draw")) is not None:
        number = _WHOLE_NUMBER(given)
        if number is None or int(number[1]) > MAX_INTEGER:
            raise BadInput(f"Cacheapp-Draw must be a whole number from 0 to {MAX_INTEGER:,}, not {given!r:.40}.")
        draw = int(number[1])
    directives = {word.strip() for word in headers.get("cache-control", "").lower().split(",")}
    if {"no-cache", "only-if-cached"} <= directives:
        raise BadInput("Cache-Control has both only-if-cached, which only reads, and no-cache, which never does.")
    route = where.route if is_model_call(method, where) else None
    sent = (headers[name].rpartition(" ")[2] for name in CREDENTIAL_HEADERS if name in headers)
    return Asked(
        request=route and requests.read(where, route, headers, body, draw),
        api=route and route.api,
        read="no-cache" not in directives,
        write="no-store" not in directives,
        offline="only-if-cached" in directives,
        credentials=frozenset([*sent, *where.credentials]),
    )
