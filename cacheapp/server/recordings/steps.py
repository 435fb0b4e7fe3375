"""The steps of attached recordings, as the database holds them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from django.db.models import Q, QuerySet

from cacheapp.audit.recording import Step, StepMatcher, text_match
from cacheapp.core import jsontext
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
    return attached(cache).filter(Q(key__in=keys) | Q(legacy_key__in=keys) | Q(matched_key__in=keys))


def by_key(cache: RegisteredCache, keys: Sequence[str]) -> dict[str, list[Step]]:
    """The steps that each of these entries would answer."""
    if not attached(cache).exists():
        return {}
    rows = list(under_keys(cache, keys))
    found = dict(StepMatcher([from_row(row) for row in rows if row.key], cache.store.reader().holds).by_key)
    return {row.matched_key: [from_row(row)] for row in rows if row.matched_key} | found


def for_entry(cache: RegisteredCache, entry: Entry) -> RecordedStep | None:
    """The step that is known to have asked for an entry."""
    rows = under_keys(cache, [entry.key])
    same_text = rows.filter(key="", match=text_match(entry.reply.model, entry.reply.text))
    return rows.exclude(key="").first() or same_text.first()


def prompt_of(cache: RegisteredCache, entry: Entry) -> Any:
    """What was asked, from the entry or else from a recording. None if that is not known."""
    prompt = entry.question()
    step = for_entry(cache, entry) if prompt is None else None
    return from_row(step).prompt if step else prompt


def match_by_text(cache: RegisteredCache) -> set[str]:
    """Match the steps that have no key to entries, by model and reply. Returns the keys whose match has changed."""
    keyless = list(attached(cache).filter(key=""))
    if not keyless:
        return set()
    prompts: dict[str, set[str]] = defaultdict(set)
    for row in keyless:
        prompts[row.match].add(jsontext.dump(from_row(row).prompt))
    holders: dict[str, list[str]] = defaultdict(list)
    for entry in cache.store.entries():
        if (match := text_match(entry.reply.model, entry.reply.text)) in prompts:
            holders[match].append(entry.key)
    changed = set()
    for row in keyless:
        key = holders[row.match][0] if len(holders[row.match]) == len(prompts[row.match]) == 1 else ""
        if key != row.matched_key:
            changed |= {key, row.matched_key}
            RecordedStep.objects.filter(pk=row.pk).update(matched_key=key)
    return changed - {""}


def blank(rows: QuerySet[RecordedStep]) -> int:
    return rows.update(content=None, key="", legacy_key="", match="", matched_key="", recording="")
