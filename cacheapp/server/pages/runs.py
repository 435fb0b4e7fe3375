"""The pages of runs: their list, one run's timeline, why calls missed, and publishing a run."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from cacheapp.core import conversation, jsontext, keys, wire
from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.limits import MIB
from cacheapp.core.reply import reply_as_text
from cacheapp.core.wording import counted
from cacheapp.runs.differences import Difference
from cacheapp.runs.explainer import record_of_one_miss
from cacheapp.runs.explanation import Cause, Explanation, causes
from cacheapp.runs.record import COMPANION, HIT, MISS, NO_HASHES, OUTCOMES, UNCACHED, RunCall, RunHeader, RunRecord
from cacheapp.runs.replies import reply_of
from cacheapp.server import old_pins
from cacheapp.server.auth.access import ADMIN
from cacheapp.server.caches import exports, runs
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, PageRequest, cache_page, page, tell
from cacheapp.server.recordings import steps
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.stores.versions import HeldReply
from cacheapp.transfer import call_rows, compare, export, publishing

_RUNS_A_PAGE, _CALLS_A_PAGE = 50, 50
_EXPLAINED_AT_FIRST, _SHOWN_CAUSES, _SHOWN_DIFFERENCES = 300, 30, 5
# With this few calls, the causes come with the page. Otherwise they follow it.
_EXPLAINED_AT_ONCE = 40

_BRIEFLY_EXPLAINED = 100

_main_causes: BoundedMemo[object, str] = BoundedMemo(MIB)
_causes: BoundedMemo[object, tuple[list["ShownCause"], int, int]] = BoundedMemo(16 * MIB)


@dataclass(frozen=True, slots=True)
class TimelineRow:
    """A row of the timeline. `left` and `width` place its bar, in percent of the run."""

    call: RunCall
    offset: float
    left: str
    width: str
    question: str
    answer: str | None
    link: str | None


@dataclass(frozen=True, slots=True)
class ShownCause:
    first: Explanation
    misses: int
    followed: int
    question: str
    link: str | None
    differences: list[tuple[str, list[compare.Piece], list[compare.Piece]]]


@page()
def listing(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    headers = [] if cache.store.why_missing() else IndexedRunLog(cache).headers()
    shown = Paginator(headers, _RUNS_A_PAGE).get_page(request.GET.get("page"))
    return cache_page(request, "runs.html", cache, page=shown)


@page()
def detail(request: PageRequest, cache: RegisteredCache, run: str) -> HttpResponse:
    log = IndexedRunLog(cache)
    header, outcome = log.find(run), request.GET.get("outcome", "")
    totals = header.totals
    counts = {"": totals.calls + totals.kept, HIT: totals.hits, MISS: totals.misses}
    counts |= {UNCACHED: totals.uncached, COMPANION: totals.kept}
    outcome = outcome if outcome in OUTCOMES else ""
    shown = Paginator(range(counts[outcome]), _CALLS_A_PAGE).get_page(request.GET.get("page"))
    has_text = header.source == "recording" or bool(totals.uncached or totals.misses)
    calls = log.page(header, outcome, max(0, shown.start_index() - 1), _CALLS_A_PAGE, text=has_text)
    earlier = [each for each in log.headers() if each.started < header.started]
    context: dict[str, Any] = {
        "run": header,
        "page": shown,
        "outcome": outcome,
        "outcomes": [(name, count) for name, count in counts.items() if count or not name],
        "steps": [_step(cache, header, call) for call in calls],
        "is_pinned": any(pin.id == header.id for pin in old_pins.move_and_list(cache)),
        "unchecked": None if RunRecord(header, calls).has_hashes else NO_HASHES,
        "replay": header.replay_command(cache.name) if header.state != "running" else None,
        "rerun": header.rerun_command(cache.name),
        "before": next((each for each in earlier if each.name == header.name), next(iter(earlier), None)),
    }
    context["has_requests"] = any(step.question for step in context["steps"])
    if totals.misses and (totals.calls <= _EXPLAINED_AT_ONCE or "why" in request.GET):
        context |= _why(cache, header, everything=request.GET.get("why") == "all")
    return cache_page(request, "run.html", cache, **context)


@page()
def run_causes(request: PageRequest, cache: RegisteredCache, run: str) -> HttpResponse:
    """The part of a run's page that takes longest, for htmx."""
    header = IndexedRunLog(cache).find(run)
    return render(
        request, "parts/causes.html", {"cache": cache, "run": header, **_why(cache, header, everything=False)}
    )


@page()
def one_miss(request: PageRequest, cache: RegisteredCache, key: str) -> HttpResponse:
    """Why a look-up in the recent activity missed."""
    missed = cache.activity.filter(key=keys.any_key(key), kind="miss").order_by("-pk").first()
    if missed is None:
        raise NotFound("That miss is no longer in the recent activity.")
    kept = wire.request_from_json(json.loads(missed.request)) if missed.request else None
    call = RunCall(missed.time, key, kept.draw if kept else 0, MISS, request=kept)
    return cache_page(request, "miss.html", cache, missed=missed, cause=explain_one(cache, call))


@page()
def publish(request: PageRequest, cache: RegisteredCache, run: str) -> HttpResponse:
    header, with_prompts = IndexedRunLog(cache).find(run), "no_prompts" not in request.GET
    name = f"{exports.file_stem(header)}.zip"
    context: dict[str, Any] = {"run": header, "prompts": with_prompts, "file_name": name}
    try:
        what = RegisteredHandle(request.actor, cache).select(
            Filter.from_params({"run": header.id}), prompts=with_prompts
        )
        digest = export.digest(cache.store, what)
    except BadInput as error:
        return cache_page(request, "publish.html", cache, 409, error=error, **context)
    assert what.run is not None
    context |= {"digest": digest, "entries": len({call.ref for call in what.run.calls})}
    context |= {
        "replay": publishing.replay_line(header, name),
        "gaps": list(publishing.gaps(cache.store, what.run.record)),
    }
    return cache_page(request, "publish.html", cache, command=shlex.join(header.for_elsewhere().command), **context)


@page(ADMIN, FORM)
def delete(request: PageRequest, cache: RegisteredCache, run: str) -> HttpResponse:
    header = IndexedRunLog(cache).find(run)
    if request.method != "POST":
        return cache_page(request, "confirm/run.html", cache, run=header)
    versions = RegisteredHandle(request.actor, cache).delete_run(header)
    also = f", and {counted(versions, 'earlier version')}" if versions else ""
    tell(request, f"Deleted the run {header.label}{also}.")
    return redirect("runs", cache.name)


def link_to(cache: RegisteredCache, call: RunCall, held: HeldReply) -> str:
    """The address of the very reply that a call got."""
    return f"{reverse('entry', args=[cache.name, call.key])}?reply={held.entry.reply_hash}"


def main_cause(cache: RegisteredCache, header: RunHeader) -> str:
    """A line on why a small rerun missed. It is blank for any other run, whose explanation may take long."""
    totals, version = header.totals, (cache.pk, header.id)
    if (
        not (
            header.ended
            and totals.hits
            and 0 < totals.misses <= _BRIEFLY_EXPLAINED
            and totals.calls <= 20 * _BRIEFLY_EXPLAINED
        )
        or cache.indexing
    ):
        return ""
    if (line := _main_causes.get(version)) is None:
        found = causes(runs.explain_for_good(cache, IndexedRunLog(cache).find_record(header.id, requests=True)))
        line = max(found, key=lambda cause: cause.count).describe() if found else ""
        _main_causes.put(version, line, len(line))
    return line


def explain_one(cache: RegisteredCache, call: RunCall) -> ShownCause:
    return _shown(cache, causes(list(runs.explain(cache, record_of_one_miss(call))))[0], call)


def _why(cache: RegisteredCache, header: RunHeader, *, everything: bool) -> dict[str, Any]:
    version = cache.pk, cache.revision, cache.indexing, header.id, header.totals, everything
    if (found := _causes.get(version)) is None:
        record = IndexedRunLog(cache).find_record(header.id, requests=True)
        told = runs.explain_for_good(cache, record, None if everything else _EXPLAINED_AT_FIRST)
        grouped, calls = causes(told), {call.key: call for call in record.calls if call.outcome == MISS}
        found = (
            [_shown(cache, each, calls[each.first.key]) for each in grouped[:_SHOWN_CAUSES]],
            len(grouped),
            len(told),
        )
        _causes.put(version, found, 50_000 * len(found[0]))
    return {"causes": found[0], "more_causes": found[1] - len(found[0]), "explained": found[2]}


def _shown(cache: RegisteredCache, cause: Cause, call: RunCall) -> ShownCause:
    held = reply_of(cache.store, call)
    marked = [(each.path, *_marked(each)) for each in cause.first.differences[:_SHOWN_DIFFERENCES]]
    question, link = question_of(cache, call, held), link_to(cache, call, held) if held else None
    return ShownCause(cause.first, len(cause.misses), len(cause.followed), question, link, marked)


def _marked(difference: Difference) -> tuple[list[compare.Piece], list[compare.Piece]]:
    values = difference.was, difference.now
    sides = ("" if each is None else each if isinstance(each, str) else jsontext.dump(each) for each in values)
    return compare.marked(*sides)


def _step(cache: RegisteredCache, header: RunHeader, call: RunCall) -> TimelineRow:
    held = reply_of(cache.store, call)
    whole, offset = max(header.seconds, 1e-3), max(0, call.time - header.started)
    left = min(99.0, 100 * offset / whole)
    width = min(100 - left, max(1.0, 100 * call.seconds / whole))
    answer, link = (compare.preview(reply_as_text(held.entry)), link_to(cache, call, held)) if held else (None, None)
    return TimelineRow(call, offset, f"{left:.2f}", f"{width:.2f}", question_of(cache, call, held), answer, link)


def question_of(cache: RegisteredCache, call: RunCall, held: HeldReply | None) -> str:
    """Where the run's own reply is gone or was never kept, any entry under its key has the same request."""
    entry = held.entry if held else cache.store.find(call.key) if call.key else None
    asked = call_rows.prompt_of(call, entry) or (entry and steps.prompt_of(cache, entry))
    turns = conversation.read(asked)
    last, first = conversation.question(turns), conversation.question(turns[::-1])
    # A follow-up such as "Now give only the answer." says little without the start of its conversation.
    return compare.preview(last if first == last else f"{compare.preview(first)[:120]} … {last}")
