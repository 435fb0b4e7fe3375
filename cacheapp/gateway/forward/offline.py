"""What an offline run does with a request that it does not cache: let it through, stand in for it, or refuse it."""

import re

from cacheapp.gateway import intake, messages
from cacheapp.gateway.forward.placeholders import Placeholders
from cacheapp.gateway.messages import Answer
from cacheapp.gateway.upstream import Outgoing
from cacheapp.providers import hosts
from cacheapp.providers.requests import Target

_ASKS_IF_UP = re.compile(r"(?:/v1)?/(?:healthz?|ready|ping)/?").fullmatch
_IN_AN_API = re.compile(r"/v\d\w*(?:/|$)|^/(?:api|openai)/").search


def answer(where: Target, outgoing: Outgoing, placeholders: Placeholders, *, to_provider: bool) -> Answer | None:
    """None for a request that is harmless."""
    if token := placeholders.token_answer(where, outgoing):
        return token
    if not to_provider:
        return refusal(where) if intake.asks_a_model(outgoing) else None
    if outgoing.method not in ("GET", "HEAD"):
        return refusal(where)
    if _ASKS_IF_UP(where.path):
        # The run is the server now, and a program that waits for one must not wait for ever.
        return messages.own_answer({"status": "ok"})
    # A host of one's own may serve data beside a model.
    return refusal(where) if hosts.is_hosted(where.host or "") or _IN_AN_API(where.path) else None


def refusal(where: Target) -> Answer:
    told = f"The run is offline, and this request is never cached. --pass {where.address} lets it through."
    return messages.refusal(None, 412, "miss", told)
