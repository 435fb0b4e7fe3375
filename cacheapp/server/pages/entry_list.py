"""The list of a cache's entries, with search and facets, and its export."""

from dataclasses import dataclass
from urllib.parse import quote, urlencode

from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import render
from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

from cacheapp.audit import hidden
from cacheapp.core.errors import BadInput
from cacheapp.core.keys import listed_key
from cacheapp.server.caches import exports
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.caches.summary import summarise
from cacheapp.server.index import terms
from cacheapp.server.index.browse import SORTS, Order, Selection
from cacheapp.server.index.filters import NONE, Filter
from cacheapp.server.index.rows import SEPARATOR, Facets
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.pages.base import FORM, PageRequest, page
from cacheapp.server.stats import usage
from cacheapp.transfer import export as exporting

PAGE_SIZE = 50
_FACET_VALUES, _MOST_FACET_VALUES = 15, 1_000
_FACET_TITLES = {
    "model": "Model",
    "served_model": "Served by",
    "finish_reason": "Finish reason",
    "key_kind": "Key",
    "finding": "Finding",
    "stored_by": "Writer",
    "usable": "Usable",
}


@dataclass(frozen=True, slots=True)
class Line:
    row: IndexedEntry
    facets: Facets
    preview: SafeString
    question: SafeString


@dataclass(frozen=True, slots=True)
class FacetValue:
    label: str
    count: int
    query: str
    chosen: bool


class ListView:
    """What the URL says to show. Every link on the page is this with one thing changed."""

    def __init__(self, request: PageRequest) -> None:
        given = request.GET
        self.filter, self.order = filter_of(request), Order.parse(given.get("sort", ""))
        self.mode = given.get("as", "")
        """How replies are shown, which holds from one entry to the next."""
        self.params = self.filter.params() | {"in": given.get("in", ""), "sort": given.get("sort", ""), "as": self.mode}
        self.place = {name: given[name] for name in ("after", "before") if name in given}

    def query(self, **changed: str) -> str:
        return urlencode({name: value for name, value in (self.params | changed).items() if value})

    @property
    def entry_query(self) -> str:
        return self.query(**self.place)

    def move_to(
        self, row: IndexedEntry, selection: Selection, previous: IndexedEntry | None, next: IndexedEntry | None
    ) -> None:
        """Make `place` a page of the list that has this row, as after Next has stepped off the last one."""
        rows = _page_of(selection, self.order, self.place.get("after"), self.place.get("before"))[0]
        if row in rows:
            return
        if next and next in rows:
            self.place = {"before": self.order.cursor(next)}
        else:
            self.place = {"after": self.order.cursor(previous)} if previous else {}


def filter_of(request: PageRequest) -> Filter:
    """The filter in a page's URL. Unlike REST and the commands, a page searches prompts too."""
    return Filter.from_params({**request.GET.dict(), "in": request.GET.get("in") or "all"})


@page()
def listing(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    view, summary = ListView(request), summarise(cache)
    # The list asks every few seconds whether it is out of date, and it seldom is.
    jobs = " ".join(f"{status.state}-{status.job.done}" for status in summary.jobs.values())
    shown, polling = (
        f"{cache.revision} {cache.lookups} {' '.join(summary.state)} {bool(summary.drift)} {jobs}".strip(),
        request.htmx.trigger == "results",
    )
    if polling and request.headers.get("Cacheapp-Shown") == shown:
        return HttpResponse(status=204)
    selection = Selection(cache, view.filter)
    rows, earlier, later = _page_of(selection, view.order, request.GET.get("after"), request.GET.get("before"))
    previews, questions = selection.previews(rows), selection.previews(rows, "prompt")
    words = [word.typed for word in selection.query.words] if selection.query else []
    context = {
        "cache": cache,
        "summary": summary,
        "shown": shown,
        "view": view,
        "selection": selection,
        "lines": [
            Line(
                row,
                selection.groups[row.group_id],
                _highlighted(previews.get(row.pk, ""), words),
                _highlighted(_question(questions.get(row.pk, "")), words),
            )
            for row in rows
            if row.group_id in selection.groups
        ],
        "facets": _facets(selection, view),
        "chips": [
            (_FACET_TITLES.get(name, name).lower(), value, view.query(**{name: ""}))
            for name, value in view.filter.params().items()
            if name not in ("q", "in")
        ],
        "sorts": {
            sort: view.query(sort=f"{sort}-asc" if view.order == Order(sort) else sort)
            for sort in SORTS
            if cache.store.can.look_up or sort != "hits"
        },
        "filter_query": view.query(**{"sort": "", "as": ""}),
        "at_least": max(selection.total, len(rows) + later),
        "has_questions": any(questions.values()),
        "all_hits_known": usage.all_hits_name_their_entry(cache),
        "previous": earlier and view.query(before=view.order.cursor(rows[0])),
        "next": later and view.query(after=view.order.cursor(rows[-1])),
    }
    if request.htmx.target != "results" or request.htmx.history_restore_request:
        return render(request, "entries.html", context)
    response = render(request, "parts/results.html", context)
    if not polling:
        response["HX-Replace-Url"] = f"{quote(request.path)}?{view.query()}".rstrip("?")
    return response


@page(methods=FORM)
def export(request: PageRequest, cache: RegisteredCache) -> HttpResponseBase:
    """Download the ticked entries, or else all that the filter in the URL matches."""
    chosen, format = filter_of(request), request.GET.get("format", "jsonl")
    if format not in exporting.CONTENT_TYPES:
        raise BadInput(f"`format` must be one of {', '.join(exporting.CONTENT_TYPES)}.")
    if "calls" in request.GET:
        return exports.download_calls(cache, chosen, format, prompts="no_prompts" not in request.GET)
    ticked = sorted(set(map(listed_key, request.POST.getlist("key"))))
    what = RegisteredHandle(request.actor, cache).select(chosen, ticked, prompts="no_prompts" not in request.GET)
    return exports.download(cache, what, format)


def _question(preview: str) -> str:
    """One message of a prompt: its question, or the one in which the search's first word was found."""
    before, separator, rest = preview.partition(SEPARATOR.strip())
    return rest.partition(separator)[0] if separator and before.startswith("…") and len(before) < 52 else before


def _page_of(
    selection: Selection, order: Order, after: str | None, before: str | None
) -> tuple[list[IndexedEntry], bool, bool]:
    """One page of rows, and whether there are any before it and after it."""
    if before:
        rows = selection.page(order.reversed(), before, PAGE_SIZE + 1)
        if len(rows) > PAGE_SIZE:
            return rows[PAGE_SIZE - 1 :: -1], True, True
    elif after and (rows := selection.page(order, after, PAGE_SIZE + 1)):
        return rows[:PAGE_SIZE], True, len(rows) > PAGE_SIZE
    rows = selection.page(order, None, PAGE_SIZE + 1)
    return rows[:PAGE_SIZE], False, len(rows) > PAGE_SIZE


def _facets(selection: Selection, view: ListView) -> dict[str, list[FacetValue]]:
    facets = {}
    for name, counts in selection.facets().items():
        chosen = view.params.get(name)
        values = sorted(counts, key=lambda value: (value == NONE, -counts[value], value))[:_MOST_FACET_VALUES]
        if chosen and chosen not in values[:_FACET_VALUES]:
            values = [chosen, *(value for value in values if value != chosen)]
        says_nothing = {"usable": "yes", "key_kind": NONE if selection.cache.store.format.is_native else "current"}.get(
            name, NONE
        )
        if chosen or (values and values != [says_nothing]):
            facets[_FACET_TITLES[name]] = [
                FacetValue(
                    value, counts[value], view.query(**{name: "" if value == chosen else value}), value == chosen
                )
                for value in values
            ]
    return facets


def _highlighted(text: str, words: list[str]) -> SafeString:
    text, pieces, last = hidden.reveal(" ".join(text.split())), [], 0
    for start, end in terms.occurrences(text, words):
        pieces += [escape(text[last:start]), f"<mark>{escape(text[start:end])}</mark>"]
        last = end
    return mark_safe("".join([*pieces, escape(text[last:])]))
