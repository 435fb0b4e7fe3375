"""Finds what makes a run's results other than they seem: a mix of models, or samples that it had before."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from cacheapp.core.errors import CacheappError
from cacheapp.core.wording import counted
from cacheapp.runs.active import EARLIER_CONVERSATION, UNKNOWN_WEIGHTS, ActiveRun
from cacheapp.runs.log import log_of
from cacheapp.runs.precedents import Precedents
from cacheapp.runs.record import HIT, RunCall, RunHeader, RunRecord
from cacheapp.runs.replicates import changed_number
from cacheapp.stores.base import Store

_LATEST_RUNS = 20

is_router = re.compile(r"(?i)(?:^|[/_-])(?:auto|router)\b|@preset|,").search
"""Whether a model's name stands for several models by design."""


def served_models(record: RunRecord) -> Iterator[tuple[str, Counter[str]]]:
    """Each name that more than one model answered for, with how many replies each gave."""
    served: dict[tuple[str | None, str], Counter[str]] = defaultdict(Counter)
    for call in record.model_calls:
        if call.model and not is_router(call.model):
            served[call.host, call.model][call.served_model or call.model] += 1
    return ((model, counts) for (_, model), counts in served.items() if len(counts) > 1)


def describe_mix(model: str, counts: Counter[str]) -> str:
    named = " and ".join(f"{name} ({counted(count, 'reply', 'replies')})" for name, count in counts.most_common(5))
    return f"The run mixes models: {model} was answered by {named}."


def mixes_by_cache(record: RunRecord, precedents: Precedents) -> list[str]:
    """The mixes that the provider did not give to any one run."""
    hit = {call.model for call in record.answered if call.outcome == HIT}
    advice = "To ask again, add --refresh, or remove the older replies: cacheapp delete CACHE --served-model NAME"
    return [
        f"{describe_mix(model, counts)} {advice}"
        for model, counts in served_models(record)
        if model in hit and not precedents.provider_mixed_them(model, set(counts))
    ]


def repeated_samples(record: RunRecord, interrupted: RunRecord, sampled_hits: set[str]) -> str | None:
    """Says so if a run seems to have resumed an interrupted one, and was given that one's samples again."""
    before, now = ({call.key for call in each.answered} for each in (interrupted, record))
    if not (before - now and before & sampled_hits) or record.header.why_incomplete:
        return None
    return (
        f"The run skipped {counted(len(before - now), 'call')} of the interrupted run {interrupted.header.label}, and "
        f"got {counted(len(before & sampled_hits), 'sample')} of that run again. If the program resumed from its own "
        f"checkpoint, those are duplicates: run it with --continue {interrupted.header.id}"
    )


def _stale_hits(record: RunRecord, interrupted: RunRecord) -> str | None:
    stale = {call.key for call in record.calls if call.outcome == HIT} - set(interrupted.used_keys())
    is_same = list(record.header.command) == list(interrupted.header.command)
    if not (stale and is_same and interrupted.header.flags.refresh) or record.header.flags.refresh:
        return None
    return (
        f"The refresh {interrupted.header.label} stopped early, so {counted(len(stale), 'hit')} had a reply from "
        "before it. To finish it, add --refresh."
    )


def _possible_seed(header: RunHeader, precedents: Precedents) -> str | None:
    """Says so if a command is new, and an earlier one had only another number, which may be a seed."""
    earlier = [
        each.command for each in precedents.latest(_LATEST_RUNS) if each.flags.replicate == header.flags.replicate
    ]
    if any(list(each) == list(header.command) for each in earlier):
        return None
    if changed := next(filter(None, (changed_number(each, header.command) for each in earlier)), None):
        return (
            f"The command differs from an earlier one only in numbers, as in `{changed}`, so it got the same samples. "
            "If that is a seed, name it with --replicate."
        )
    return None


def _follows_a_forgotten_reply(call: RunCall) -> bool:
    fields = call.request.fields() if call.status in (400, 404) and call.request else {}
    return bool(fields.get("previous_response_id") or fields.get("previous_interaction_id"))


def warnings_about(run: ActiveRun, record: RunRecord, store: Store, interrupted: RunHeader | None) -> Iterator[str]:
    """What may be wrong with an ended run's results, short of a mix that the cache made."""
    yield from sorted(run.lost_hooks)
    with suppress(CacheappError):
        if interrupted and (run.sampled_hits or interrupted.flags.refresh):
            before = log_of(store).read(interrupted, requests=False)
            yield from filter(None, [repeated_samples(record, before, run.sampled_hits), _stale_hits(record, before)])
    if run.sampled_hits and not run.replay and (told := _possible_seed(record.header, run.precedents)):
        yield told
    if not run.header.flags.offline:
        for name, (_, header) in run.weights.assumed.items():
            yield f"The weights at {name} could not be checked. They are taken to be those of the run {header.label}."
        for name in sorted(run.weights.unanswered - run.weights.assumed.keys()) if record.header.totals.hits else ():
            yield f"The weights at {name} could not be checked. If the model has changed, add --refresh."
        if count := run.notes[EARLIER_CONVERSATION]:
            yield (
                f"The run used {counted(count, 'cached reply', 'cached replies')} in a conversation that began before "
                "it. If that has gained turns since, add --refresh."
            )
        if record.header.totals.hits and any(map(_follows_a_forgotten_reply, record.calls)):
            yield "The provider refused to go on from a cached reply, which it may have forgotten. Add --refresh."
    if count := run.notes[UNKNOWN_WEIGHTS]:
        yield (
            f"The run used {counted(count, 'cached reply', 'cached replies')} whose weights are not known. "
            "If the model has changed, add --refresh."
        )
