"""Decides whether an upstream's answer is stored: as a whole reply, or within a run as it was seen."""

from cacheapp import providers
from cacheapp.core import jsontext, storing
from cacheapp.core.errors import BadInput, NotStorable
from cacheapp.core.reply import Entry, Raw, Reply
from cacheapp.gateway.messages import CacheRequest, Head
from cacheapp.providers.base import ERROR, FILTERED
from cacheapp.providers.requests import SHORTEST_CREDENTIAL, ModelRequest


def entry_for(request: CacheRequest, head: Head, body: bytes) -> Entry:
    """The entry for an answer. Raises `NotStorable`, with the reason as its code."""
    call = request.call
    assert call is not None
    if head.status != 200:
        raise NotStorable("", "error-status")
    if any(len(secret) >= SHORTEST_CREDENTIAL and secret.encode() in body for secret in request.credentials):
        raise NotStorable("", "credential")
    raw = Raw.of(call.api.name, head.content_type, body)
    try:
        reply = providers.with_raw(Reply(model=call.model, status=head.status, raw=raw))
    except BadInput as error:
        raise NotStorable("", "too-large" if error.code == "too-large" else "unreadable") from None
    try:
        _check_whole(call, reply)
    except NotStorable:
        if request.run is None:
            raise
        if not providers.is_finished(raw):
            raise NotStorable("", "failed" if reply.finish_reason == ERROR else "unfinished") from None
        return Entry(call.key, reply, as_seen=True)
    return Entry(call.key, reply, as_seen=bool(call.stateful))


def _check_whole(call: ModelRequest, reply: Reply) -> None:
    if not reply.ok:
        raise NotStorable("", {FILTERED: "refused", ERROR: "failed"}.get(reply.finish_reason or "", "unfinished"))
    storing.check_storable(reply, expect_json=call.expect_json)
    broken = {each.name for each in reply.parts.tool_calls if not jsontext.parses(each.arguments or "{}")}
    if broken and broken & call.tools_with_schema():
        raise NotStorable("", "broken-json")
