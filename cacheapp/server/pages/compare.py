"""Two caches, or two runs, side by side."""

import time
from functools import lru_cache, partial
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render

from cacheapp.server import run_records
from cacheapp.server.background import audits
from cacheapp.server.caches import registry
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import PageRequest, page
from cacheapp.server.recordings import steps
from cacheapp.system import files
from cacheapp.transfer import compare
from cacheapp.transfer.compare_runs import Pair, RunComparison, RunSide, compare_runs, question_of

_PARTS = ("different", "only_a", "only_b", "same")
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
    pieces: list[compare.Piece]


@page()
def side_by_side(request: PageRequest) -> HttpResponse:
    given, caches = request.GET, registry.visible(request.actor)
    if "again" in given:
        _compare.cache_clear()
        return redirect(f"{request.path}?{_without(given, 'again')}")
    chosen = [registry.get(request.actor, given[name]) if given.get(name) else None for name in "ab"]
    runs = [run_records.headers(cache)[:_MOST_RUNS] if cache else [] for cache in chosen]
    pickers = [(name, given.get(name), given.get(f"run_{name}"), found) for name, found in zip("ab", runs, strict=True)]
    context: dict[str, Any] = {"caches": caches, "pickers": pickers}
    if not (chosen[0] and chosen[1]):
        return render(request, "compare.html", context)
    if bool(given.get("run_a")) != bool(given.get("run_b")):
        error = "Choose a run on both sides, or on neither."
        return render(request, "compare.html", context | {"error": error}, status=422)
    a, b = _side(chosen[0], given.get("run_a", "")), _side(chosen[1], given.get("run_b", ""))
    comparison, made = _current_comparison(a, b)
    counts = {part: len(getattr(comparison, part)) for part in _PARTS}
    shown = given["show"] if given.get("show") in _PARTS else next(filter(counts.get, _PARTS), _PARTS[0])
    pairs = Paginator(getattr(comparison, shown), _PAGE_SIZE).get_page(given.get("page"))
    labels = ("Different replies", f"Only in {a.label}", f"Only in {b.label}", "The same in both")
    context |= {"a": a, "b": b, "shown": shown, "page": pairs, "made": made, "unread": comparison.unread[:5]}
    context["parts"] = [(part, label, counts[part]) for part, label in zip(_PARTS, labels, strict=True)]
    context["rows"] = [_row(shown, a, b, each if isinstance(each, Pair) else Pair(each, each)) for each in pairs]
    return render(request, "compare.html", context)


def _side(cache: RegisteredCache, reference: str) -> Side:
    if not reference:
        return Side(cache, "", cache.name)
    header = run_records.read(cache, reference).header
    return Side(cache, header.id, header.name or header.id)


def _row(part: str, a: Side, b: Side, pair: Pair) -> tuple[str, list[Cell]]:
    """The question where it is known, and one answer or two."""
    sides = [(a, pair.a), (b, pair.b)] if part == "different" else [(b, pair.b) if part == "only_b" else (a, pair.a)]
    texts = []
    for side, key in sides:
        with side.cache.store.reader() as reader:
            texts.append(compare.reply_text(reader, key, labelled=part == "different" and not side.run))
    pieces = compare.marked(*texts) if part == "different" else [[(compare.preview(texts[0]), False)]]
    entry = sides[0][0].cache.store.find(sides[0][1])
    question = compare.preview(question_of(partial(steps.prompt_of, sides[0][0].cache), entry)) if entry else ""
    return question, [Cell(side, key, marked) for (side, key), marked in zip(sides, pieces, strict=True)]


def _current_comparison(a: Side, b: Side) -> tuple[compare.Comparison | RunComparison, float]:
    """The comparison, and when it was made. That of two small caches is always made anew."""
    for side in (a, b):
        side.cache.store.require_present()
    is_small = indexer.is_small(a.cache) and indexer.is_small(b.cache)
    version = audits.fingerprint_of(a.cache) + audits.fingerprint_of(b.cache)
    with files.translate_os_errors(f"compare {a.label} with {b.label}"):
        return (_compare.__wrapped__ if is_small else _compare)(a, b, version)


@lru_cache(maxsize=1)
def _compare(a: Side, b: Side, version: str) -> tuple[compare.Comparison | RunComparison, float]:
    now = time.time()
    if a.run:
        sides = (
            RunSide(each.store, run_records.read(each, run), partial(steps.prompt_of, each)) for each, run, _ in (a, b)
        )
        return compare_runs(*sides), now
    with a.cache.store.reader() as first, b.cache.store.reader() as second:
        return compare.compare(first, second), now


def _without(query: Any, name: str) -> str:
    rest = query.copy()
    del rest[name]
    return str(rest.urlencode())
