"""Decides whether an upstream's answer is stored: as a whole reply, or within a run as it was seen."""

from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

from cacheapp import providers
from cacheapp.core import jsontext, secrets, storing
from cacheapp.core.errors import BadInput, NotStorable
from cacheapp.core.reply import Entry, Raw, Reply
from cacheapp.gateway.messages import CacheRequest, Head
from cacheapp.providers import companions, reply_headers
from cacheapp.providers.base import ERROR, FILTERED, Role
from cacheapp.providers.requests import ModelRequest


def entry_for(request: CacheRequest, head: Head, body: bytes) -> Entry:
    """The entry for an answer. Raises `NotStorable`, with the reason as its code."""
    call = request.call
    assert call is not None
    if head.status in (307, 308) and request.run and call.role in (Role.CALL, Role.CREATE, Role.JOB):
        return _redirect(call, head)
    if head.status not in ((200,) if call.role is Role.CALL else (200, 201, 202)):
        raise NotStorable("", "error-status")
    if any(len(secret) >= secrets.SHORTEST_KEY and secret.encode() in body for secret in request.credentials):
        raise NotStorable("", "credential")
    raw = Raw.of(call.api.name, head.content_type, body, reply_headers.kept(head.headers))
    if call.role is Role.JOB:
        state = providers.plain_body(raw)
        if companions.has_failed(state):
            raise NotStorable("", "failed")
        raw = replace(raw, api=companions.OBJECT.name) if companions.is_running(state) else raw
    try:
        reply = providers.with_raw(Reply(model=call.model, status=head.status, raw=raw))
    except BadInput as error:
        raise NotStorable("", "too-large" if error.code == "too-large" else "unreadable") from None
    if call.role is Role.LIST and not reply.ok:
        raise NotStorable("", "unknown-route")
    if call.role is not Role.CALL and not providers.is_finished(raw):
        raise NotStorable("", "unfinished" if companions.is_running(providers.plain_body(raw)) else "failed")
    try:
        _check_whole(call, reply)
    except NotStorable:
        if request.run is None:
            raise
        if not providers.is_finished(raw):
            raise NotStorable("", "failed" if reply.finish_reason == ERROR else "unfinished") from None
        return Entry(call.key, reply, as_seen=True)
    return Entry(call.key, reply, as_seen=bool(call.stateful) or call.role is not Role.CALL)


def _redirect(call: ModelRequest, head: Head) -> Entry:
    """Its body is where it leads, so that its hash covers that."""
    location = dict(head.headers).get("location", "")
    parts = urlsplit(location)
    is_signed = any(secrets.is_secret(*pair, in_url=True) for pair in parse_qsl(parts.query))
    if not location or "@" in parts.netloc or is_signed:
        raise NotStorable("", "credential" if location else "error-status")
    raw = Raw(companions.REDIRECT.name, "text/plain", location)
    return Entry(call.key, providers.with_raw(Reply(status=head.status, raw=raw)), as_seen=True)


def _check_whole(call: ModelRequest, reply: Reply) -> None:
    if not reply.ok:
        raise NotStorable("", {FILTERED: "refused", ERROR: "failed"}.get(reply.finish_reason or "", "unfinished"))
    storing.check_storable(reply, expect_json=call.expect_json)
    broken = {each.name for each in reply.parts.tool_calls if not jsontext.parses(each.arguments or "{}")}
    if broken and broken & call.tools_with_schema():
        raise NotStorable("", "broken-json")
