"""Two caches, or two runs, side by side."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from cacheapp.core import conversation
from cacheapp.core.reply import reply_as_text
from cacheapp.runs.record import RunHeader
from cacheapp.runs.replies import reply_of
from cacheapp.server.background import audits
from cacheapp.server.caches import registry
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages import runs
from cacheapp.server.pages.base import PageRequest, page
from cacheapp.server.recordings import steps
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.system import os_errors
from cacheapp.transfer import compare
from cacheapp.transfer.compare_runs import Pair, RunComparison, RunSide, compare_runs

_PARTS = ("different", "only_a", "only_b", "same_text", "same")
_PAGE_SIZE = 20
_MOST_RUNS = 200


class Side(NamedTuple):
    cache: RegisteredCache
    run: str
    """Its id, or blank for the whole cache."""
    label: str


class Cell(NamedTuple):
    side: Side
    key: str
    link: str
    question: str
    pieces: list[compare.Piece]


@page()
def side_by_side(request: PageRequest) -> HttpResponse:
    given, caches = request.GET, registry.visible(request.actor)
    if "again" in given:
        _compare.cache_clear()
        return redirect(f"{request.path}?{_without(given, 'again')}")
    chosen = [registry.get(request.actor, given[name]) if given.get(name) else None for name in "ab"]
    headers = [
        _offered(cache, given.get(f"run_{name}")) if cache else [] for name, cache in zip("ab", chosen, strict=True)
    ]
    pickers = [
        (name, given.get(name), given.get(f"run_{name}"), found) for name, found in zip("ab", headers, strict=True)
    ]
    context: dict[str, Any] = {"caches": caches, "pickers": pickers}
    if not (chosen[0] and chosen[1]):
        return render(request, "compare.html", context)
    if bool(given.get("run_a")) != bool(given.get("run_b")):
        error = "Choose a run on both sides, or on neither."
        return render(request, "compare.html", context | {"error": error}, status=422)
    a, b = _side(chosen[0], given.get("run_a", "")), _side(chosen[1], given.get("run_b", ""))
    if a.label == b.label or a.cache != b.cache:
        a, b = (side._replace(label=_full_label(side, a.cache != b.cache)) for side in (a, b))
    comparison, made = _current_comparison(a, b)
    counts = {part: len(getattr(comparison, part, ())) for part in _PARTS}
    shown = given["show"] if given.get("show") in _PARTS else next(filter(counts.get, _PARTS), _PARTS[0])
    pairs = Paginator(getattr(comparison, shown, ()), _PAGE_SIZE).get_page(given.get("page"))
    labels = ("Different replies", f"Only in {a.label}", f"Only in {b.label}", "The same text", "The same in both")
    context |= {"a": a, "b": b, "shown": shown, "page": pairs, "made": made, "unread": comparison.unread[:5]}
    context["parts"] = [
        (part, label, counts[part])
        for part, label in zip(_PARTS, labels, strict=True)
        if counts[part] or part != "same_text"
    ]
    context["rows"] = [_calls_row(shown, a, b, each) if a.run else _entries_row(shown, a, b, each) for each in pairs]
    return render(request, "compare.html", context)


def _side(cache: RegisteredCache, reference: str) -> Side:
    if not reference:
        return Side(cache, "", cache.name)
    header = IndexedRunLog(cache).find(reference)
    return Side(cache, header.id, header.name or header.id)


def _full_label(side: Side, with_cache: bool) -> str:
    """Tells two runs of one name apart."""
    if not side.run:
        return side.label
    return (
        f"{side.cache.name}: {side.label}"
        if with_cache
        else side.label
        if side.label == side.run
        else f"{side.label} ({side.run})"
    )


def _entries_row(part: str, a: Side, b: Side, key: str) -> list[Cell]:
    """One answer or two, each with its question where that is known."""
    sides = [a, b] if part == "different" else [b if part == "only_b" else a]
    with sides[0].cache.store.reader() as first, sides[-1].cache.store.reader() as second:
        if part == "different":
            pieces: Sequence[list[compare.Piece]] = compare.marked(*compare.differing_texts(first, second, key))
        else:
            pieces = [[(compare.preview(compare.reply_text(first, key)), False)]]
    entry = sides[0].cache.store.find(key)
    question = compare.preview(
        conversation.question(conversation.read(entry and steps.prompt_of(sides[0].cache, entry)))
    )
    links = (reverse("entry", args=[side.cache.name, key]) for side in sides)
    return [Cell(side, key, link, question, marked) for side, link, marked in zip(sides, links, pieces, strict=True)]


def _calls_row(part: str, a: Side, b: Side, pair: Pair) -> list[Cell]:
    calls = [(side, call) for side, call in zip((a, b), pair, strict=True) if call][: 1 if part == "same" else 2]
    found = [(side, call, held) for side, call in calls if (held := reply_of(side.cache.store, call))]
    entries = [held.entry for _, _, held in found]
    pieces: Sequence[list[compare.Piece]] = [[(compare.preview(reply_as_text(each)), False)] for each in entries]
    if len(entries) == 2:
        pieces = compare.marked(*compare.telling_texts(*entries))
    return [
        Cell(side, call.key, runs.link_to(side.cache, call, held), runs.question_of(side.cache, call, held), marked)
        for (side, call, held), marked in zip(found, pieces, strict=True)
    ]


def _current_comparison(a: Side, b: Side) -> tuple[compare.Comparison | RunComparison, float]:
    """The comparison, and when it was made. That of two small caches is always made anew."""
    for side in (a, b):
        side.cache.store.require_present()
    is_small = indexer.is_small(a.cache) and indexer.is_small(b.cache)
    totals = [IndexedRunLog(side.cache).find(side.run).totals for side in (a, b) if side.run]
    version = audits.fingerprint_of(a.cache) + audits.fingerprint_of(b.cache) + repr(totals)
    with os_errors.translated(f"compare {a.label} with {b.label}"):
        return (_compare.__wrapped__ if is_small else _compare)(a, b, version)


@lru_cache(maxsize=1)
def _compare(a: Side, b: Side, version: str) -> tuple[compare.Comparison | RunComparison, float]:
    now = time.time()
    if a.run:
        sides = (RunSide(each.store, IndexedRunLog(each).find_record(run, requests=True)) for each, run, _ in (a, b))
        return compare_runs(*sides), now
    with a.cache.store.reader() as first, b.cache.store.reader() as second:
        return compare.compare(first, second), now


def _without(query: Any, name: str) -> str:
    rest = query.copy()
    del rest[name]
    return str(rest.urlencode())


def _offered(cache: RegisteredCache, chosen: str | None) -> list[RunHeader]:
    """The latest runs, and the chosen one however old it is."""
    found = (log := IndexedRunLog(cache)).headers(_MOST_RUNS)
    older = log.get(chosen) if chosen and all(each.id != chosen for each in found) else None
    return [*found, older] if older else found
