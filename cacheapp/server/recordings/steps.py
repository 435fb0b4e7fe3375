"""The steps of attached recordings, as the database holds them."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Q, QuerySet

from cacheapp.audit.recording import Step, StepMatcher, text_match
from cacheapp.core.reply import Entry, Reply
from cacheapp.server.models import RecordedStep, RegisteredCache

_REPLY_FIELDS = ("text", "model", "finish_reason", "ok", "cached")


def attached(cache: RegisteredCache) -> QuerySet[RecordedStep]:
    return RecordedStep.objects.filter(cache=cache, content__isnull=False).order_by("pk")


def to_row(cache: RegisteredCache, recording: str, step: Step) -> RecordedStep:
    content: dict[str, Any] = {"number": step.number, "prompt": step.prompt, "started": step.started}
    content["reply"] = {name: getattr(step.reply, name) for name in _REPLY_FIELDS}
    content["reply"]["usage"] = {"input": step.reply.usage.input, "output": step.reply.usage.output}
    keys = {"key": step.key or "", "legacy_key": step.legacy_key or ""}
    return RecordedStep(
        cache=cache, identity=step.identity, recording=recording, match=step.match, content=content, **keys
    )


def from_row(row: RecordedStep) -> Step:
    content: Any = row.content
    facts = (content["number"], Reply(**content["reply"]), content["prompt"], content["started"], row.identity)
    return Step(*facts, row.key or None, row.legacy_key or None)


def under_keys(cache: RegisteredCache, keys: Sequence[str]) -> QuerySet[RecordedStep]:
    return attached(cache).filter(Q(key__in=keys) | Q(legacy_key__in=keys))


def by_key(cache: RegisteredCache, keys: Sequence[str]) -> dict[str, list[Step]]:
    """The steps that each of these entries would answer."""
    if not attached(cache).exists():
        return {}
    return dict(StepMatcher([from_row(row) for row in under_keys(cache, keys)], cache.store.reader().holds).by_key)


def for_entry(cache: RegisteredCache, entry: Entry) -> RecordedStep | None:
    """The step that asked for an entry: by key if possible, or else by model and reply text."""
    same_text = attached(cache).filter(key="", match=text_match(entry.reply.model, entry.reply.text))
    return under_keys(cache, [entry.key]).first() or same_text.first()


def blank(rows: QuerySet[RecordedStep]) -> int:
    return rows.update(content=None, key="", legacy_key="", match="", recording="")
