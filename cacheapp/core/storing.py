"""Which replies may be stored, and which stored replies may answer."""

from cacheapp.core import jsontext
from cacheapp.core.errors import NotStorable
from cacheapp.core.reply import Reply, normal_finish_reason

_REFUSED = frozenset({"content_filter", "refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii"})
_FAILED = frozenset({"error", "failed", "cancelled"})


def why_failed(reply: Reply) -> str | None:
    finish = (reply.finish_reason or "").lower()
    if finish in _REFUSED:
        return f"The reply was refused or filtered ({reply.finish_reason})."
    if reply.ok is not True or finish in _FAILED:
        return f"The call failed with status {reply.status}." if (reply.status or 0) >= 300 else "The call failed."
    return None


def is_cut_off(reply: Reply) -> bool:
    return normal_finish_reason(reply.finish_reason) == "length"


def is_blank(reply: Reply) -> bool:
    return not (reply.text.strip() or reply.parts.tool_calls or reply.parts.embedding_sizes or reply.parts.media)


def is_json(reply: Reply) -> bool:
    """Whether the reply can answer a schema request. One that calls tools may have a remark in place of its JSON."""
    if reply.parts.tool_calls and not reply.text.lstrip().startswith(("{", "[")):
        return True
    return all(map(jsontext.parses, (reply.text, *reply.parts.further_choices)))


def may_answer(reply: Reply, *, expect_json: bool = False) -> bool:
    """Whether a stored reply is a hit. As in R, a cut-off or blank one that is already stored is."""
    return reply.ok and (not expect_json or is_json(reply))


def check_storable(reply: Reply, *, expect_json: bool = False) -> None:
    if failure := why_failed(reply):
        raise NotStorable(f"{failure} Such a reply is never stored.", "failed")
    if reply.status is not None and reply.status >= 400:
        raise NotStorable(f"The call failed with status {reply.status}, so it is not stored.", "failed")
    if is_cut_off(reply):
        raise NotStorable("The reply was cut off at the token cap, so it is not stored.", "truncated")
    if is_blank(reply):
        raise NotStorable("The reply is blank, so it is not stored.", "empty")
    if expect_json and not is_json(reply):
        raise NotStorable("The reply to a schema request is not JSON, so it is not stored.", "broken-json")


def is_storable(reply: Reply, *, expect_json: bool = False) -> bool:
    try:
        check_storable(reply, expect_json=expect_json)
    except NotStorable:
        return False
    return True


def was_answered(reply: Reply) -> bool:
    """Whether a reply with no HTTP body is a model's answer, however poor, and not a call that failed."""
    finish = (reply.finish_reason or "").lower()
    if finish in _FAILED or (reply.status or 0) >= 400:
        return False
    return finish in _REFUSED or (reply.ok and bool(finish or not is_blank(reply)))
