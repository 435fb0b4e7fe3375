"""Before a run's first call to a self-hosted model, asks its server what it serves."""

from typing import Any

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MIB
from cacheapp.gateway.messages import CacheRequest
from cacheapp.gateway.upstream import UpstreamCall, fetch
from cacheapp.providers.base import Role

SECONDS = 5.0
"""How long a server has for its answer."""


def is_due(request: CacheRequest) -> bool:
    run, call = request.run, request.call
    if not (run and call and call.role is Role.CALL) or request.offline:
        return False
    return run.weights.must_ask(call.target, call.model)


async def ask_server(request: CacheRequest, upstream: UpstreamCall, *, blocking: bool = False) -> None:
    assert request.run is not None
    assert request.call is not None

    async def get(path: str) -> tuple[int, Any]:
        try:
            status, _, body = await fetch(upstream.beside(upstream.outgoing.beside("GET", path)), 4 * MIB)
        except Exception as error:  # Each HTTP library has errors of its own.
            if "Connect" in type(error).__name__ or "Proxy" in type(error).__name__:
                raise ConnectionError from error
            return 0, None
        try:
            return status, jsontext.parse(body or b"") if status == 200 else None
        except BadInput:
            return status, None

    await request.run.weights.ask(request.call.target, request.call.model, get, blocking=blocking)
