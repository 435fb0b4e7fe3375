"""One entry's page, the images and audio that it holds, and its draws side by side."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.urls import reverse

from cacheapp import providers
from cacheapp.audit.findings import KINDS
from cacheapp.core import conversation as turns
from cacheapp.core import jsontext, keys, storing
from cacheapp.core.errors import NotFound
from cacheapp.core.reply import Entry, KeptRequest, ReplyRef, reply_as_text
from cacheapp.providers import prices, requests
from cacheapp.runs import outline
from cacheapp.server import own_prices
from cacheapp.server.caches.details import EntryDetails, read_details, read_from_fallback, read_version
from cacheapp.server.index.browse import Selection
from cacheapp.server.index.requests import IndexedRequests
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.pages import conversation, markup
from cacheapp.server.pages.base import PageRequest, cache_page, page
from cacheapp.server.pages.entry_list import ListView
from cacheapp.server.recordings import steps
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.server.stats import usage

_MOST_DRAWS, _DRAWS_A_PAGE, _DRAW_CHARACTERS = 5_000, 60, 20_000
_SHORT_VALUE, _MOST_PARAMETERS = 80, 60


@page()
def detail(request: PageRequest, cache: RegisteredCache, key: str) -> HttpResponse:
    examined, view = _examine(cache, key, request.GET.get("reply")), ListView(request)
    row = IndexedEntry.objects.filter(cache=cache, key=key).first() if examined.is_current else None
    neighbours: dict[str, Any] = {}
    if row:
        selection = Selection(cache, view.filter)
        for name, order in (("previous", view.order.reversed()), ("next", view.order)):
            neighbours[name] = next(iter(selection.page(order, order.cursor(row), 1)), None)
        view.move_to(row, selection, **neighbours)
    used_by, searched_all = IndexedRunLog(cache).users_of(key, examined.entry.reply_hash if examined.entry else None)
    return cache_page(
        request,
        "entry.html",
        cache,
        examined=examined,
        has_entry=examined.is_current or cache.store.reader().holds(key),
        row=row,
        view=view,
        all_hits_known=usage.all_hits_name_their_entry(cache),
        used_by=used_by,
        searched_all=searched_all,
        findings=[(finding, KINDS[finding.code]) for finding in examined.findings],
        back=f"{reverse('entries', args=[cache.name])}?{view.query(**view.place)}".rstrip("?") + f"#row-{key[:16]}",
        **neighbours,
        **(_content(view, cache, examined.entry) if examined.entry else {}),
    )


@page()
def media(request: PageRequest, cache: RegisteredCache, key: str, id: str) -> HttpResponse:
    """An image, a sound or a PDF. Its type comes from its first bytes, never from what the entry says."""
    own = next(read_details(cache, [keys.listed_key(key)]), None)
    versions = (held.entry for held in cache.store.replies_under(key)) if cache.store.medium else ()
    entries = filter(None, chain([own.entry if own else None], versions))
    found = next(
        filter(None, (conversation.find_media(each, steps.prompt_of(cache, each), id) for each in entries)), None
    )
    if not found:
        raise NotFound("The entry holds no such image or sound.")
    headers = {} if found.content_type.startswith(("image/", "audio/")) else {"Content-Disposition": "attachment"}
    return HttpResponse(found.data, content_type=found.content_type, headers=headers)


@page()
def draws(request: PageRequest, cache: RegisteredCache, key: str) -> HttpResponse:
    entry = _examine(cache, key).entry
    if not (entry and entry.request):
        raise NotFound("The entry's request was not kept, so its other draws cannot be found.")
    found = sorted({key, *_draw_keys(cache, entry.request)})
    places, texts = {}, set()
    for each in _entries(cache, found[:_MOST_DRAWS]):
        assert each.request is not None
        places[each.key] = each.request.context, each.request.draw, each.created or 0
        texts.add(hash(reply_as_text(each)))
    shown = Paginator(sorted(places, key=places.__getitem__), _DRAWS_A_PAGE).get_page(request.GET.get("page"))
    replies = ((each, reply_as_text(each)) for each in _entries(cache, list(shown)))
    return cache_page(
        request,
        "draws.html",
        cache,
        key=key,
        page=shown,
        draws=[(each, text[:_DRAW_CHARACTERS], len(text) > _DRAW_CHARACTERS) for each, text in replies],
        distinct=len(texts),
        more=len(found) > _MOST_DRAWS,
        question=markup.render(turns.question(turns.read(entry.question())), "text"),
    )


def _entries(cache: RegisteredCache, chosen: list[str]) -> Iterator[Entry]:
    return (each.entry for each in read_details(cache, chosen) if each.entry and each.entry.request)


def _examine(cache: RegisteredCache, key: str, reply: str | None = None) -> EntryDetails:
    """The entry under a key, or with `reply` the one that has this hash, wherever the cache holds it."""
    cache.store.require_present()
    examined = next(read_details(cache, [keys.listed_key(key)]), None)
    if reply and not (examined and examined.entry and examined.entry.reply_hash == reply):
        return read_version(cache, ReplyRef(key, reply))
    if not (examined := examined or read_from_fallback(cache, key)):
        raise NotFound(f"{cache.name} holds no entry under this key.")
    return examined


def _content(view: ListView, cache: RegisteredCache, entry: Entry) -> dict[str, Any]:
    reply, kept, prompt = entry.reply, entry.request, entry.question()
    modes = markup.modes_for(reply.text)
    mode = view.mode if view.mode in modes else modes[0]
    other_draws = len(set(_draw_keys(cache, kept)) - {entry.key}) if kept else 0
    step = steps.for_entry(cache, entry) if prompt is None else None
    host = requests.address_of(kept.url) if kept else None
    return {
        "entry": entry,
        "reply": reply,
        "modes": sorted(modes, key=markup.MODES.index),
        "mode": mode,
        "body": markup.render(reply.text, mode),
        "layout": conversation.lay_out(steps.from_row(step).prompt if step else prompt, reply),
        "raw": reply.raw and markup.best(providers.body_text(reply.raw)),
        "step": step,
        "host": host,
        "cost": prices.cost(host, reply.model, reply.usage, own_prices.listed()) if reply.model else None,
        "failure": storing.why_failed(reply),
        "other_draws": other_draws,
        "has_more_draws": other_draws >= _MOST_DRAWS,
        **(_parameters(kept) if kept else {}),
    }


def _parameters(kept: KeptRequest) -> dict[str, Any]:
    """The short settings as a list, and the rest, such as tools and schemas, as JSON."""
    given = turns.parameters(kept.fields()) | dict(kept.headers)
    texts = {name: value if isinstance(value, str) else jsontext.dump(value) for name, value in given.items()}
    short = [(name, text) for name, text in texts.items() if len(name + text) <= _SHORT_VALUE and name != "model"]
    short = short[:_MOST_PARAMETERS]
    rest = {name: value for name, value in given.items() if name not in dict(short) and name != "model"}
    return {
        "parameters": short,
        "long_names": list(rest)[:4],
        "long_parameters": rest and markup.best(jsontext.dump(rest)),
    }


def _draw_keys(cache: RegisteredCache, kept: KeptRequest) -> list[str]:
    return IndexedRequests(cache).draws_of(outline.outline(kept), _MOST_DRAWS + 1)
