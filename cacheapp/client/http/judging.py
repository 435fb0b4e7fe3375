"""Whether an upstream's answer is known to be whole, and so may be stored."""

from cacheapp import providers
from cacheapp.client.http.asking import Asked
from cacheapp.core import jsontext, storing
from cacheapp.core.errors import BadInput, NotStorable
from cacheapp.core.limits import BYTES_LIMIT
from cacheapp.core.reply import Raw, Reply
from cacheapp.providers.reading import ERROR, FILTERED

REASONS = {
    "error-status": "the status was not 200",
    "failed": "the reply reports an error",
    "refused": "the model or a filter refused",
    "truncated": "it was cut off at the token cap",
    "unfinished": "it has no proper end, or an unknown finish value",
    "empty": "it is blank",
    "broken-json": "JSON was asked for, and it does not parse",
    "unreadable": "the body is not the API's JSON",
    "credential": "it repeats the request's credential",
    "too-large": f"it is past {BYTES_LIMIT}",
    "left-early": "the caller left before the end",
    "upstream-failed": "the connection to the upstream failed",
    "invalid": "it holds text that R could not read, such as a NUL",
    "no-store": "the caller asked for that",
    "frozen": "the cache is frozen",
    "stateful": "the request uses state at the provider",
    "unknown-route": "it is not a model call",
    "not-json": "the request is not a JSON object",
}

# Local servers take a dummy key such as "ollama", which a reply may well contain.
_SHORTEST_CREDENTIAL = 20


def judge(asked: Asked, status: int, content_type: str, body: bytes) -> Reply | str:
    """The reply to store, or the code of the reason not to."""
    request = asked.request
    assert request is not None
    if status != 200:
        return "error-status"
    if any(len(secret) >= _SHORTEST_CREDENTIAL and secret.encode() in body for secret in asked.credentials):
        return "credential"
    try:
        raw = Raw(request.api, content_type, body.decode())
        reply = providers.with_raw(Reply(model=request.model, status=status, raw=raw))
        if not reply.ok:
            return {FILTERED: "refused", ERROR: "failed"}.get(reply.finish_reason or "", "unfinished")
        storing.check_storable(reply, expect_json=request.expect_json)
        odd = {call.name for call in reply.parts.tool_calls if not jsontext.parses(call.arguments or "{}")}
        if odd and odd & request.tools_with_schema():
            return "broken-json"
    except NotStorable as error:
        return error.code
    except (BadInput, UnicodeDecodeError):
        return "unreadable"
    return reply
