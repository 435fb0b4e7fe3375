"""One entry's page."""

from typing import Any

from django.http import HttpResponse
from django.urls import reverse
from django.utils.safestring import SafeString

from cacheapp.audit.findings import KINDS
from cacheapp.core import jsontext, keys
from cacheapp.core.errors import NotFound
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Entry
from cacheapp.server.caches.details import read_details
from cacheapp.server.index.browse import Selection
from cacheapp.server.models import IndexedEntry, RegisteredCache
from cacheapp.server.pages import markup
from cacheapp.server.pages.base import PageRequest, cache_page, page
from cacheapp.server.pages.entry_list import ListView
from cacheapp.server.recordings import steps

_MOST_PARTS = 200


@page()
def detail(request: PageRequest, cache: RegisteredCache, key: str) -> HttpResponse:
    cache.store.require_present()
    examined = next(read_details(cache, [keys.listed_key(key)]), None)
    if examined is None:
        elsewhere = " Its fallback directory may." if cache.store.fallback else ""
        raise NotFound(f"{cache.name} holds no entry under this key.{elsewhere}")
    view = ListView(request)
    row = IndexedEntry.objects.filter(cache=cache, key=key).first()
    neighbours: dict[str, Any] = {}
    if row:
        selection = Selection(cache, view.filter)
        for name, order in (("previous", view.order.reversed()), ("next", view.order)):
            neighbours[name] = next(iter(selection.page(order, order.cursor(row), 1)), None)
    return cache_page(
        request,
        "entry.html",
        cache,
        examined=examined,
        row=row,
        view=view,
        findings=[(finding, KINDS[finding.code]) for finding in examined.findings],
        back=f"{reverse('entries', args=[cache.name])}?{view.query()}".rstrip("?"),
        **neighbours,
        **(_content(request, cache, examined.entry) if examined.entry else {}),
    )


def _content(request: PageRequest, cache: RegisteredCache, entry: Entry) -> dict[str, Any]:
    reply = entry.reply
    modes = markup.modes_for(reply.text)
    mode = request.GET["as"] if request.GET.get("as") in modes else modes[0]
    step = steps.for_entry(cache, entry) if entry.prompt is None else None
    prompt = steps.from_row(step).prompt if step else entry.prompt
    return {
        "entry": entry,
        "reply": reply,
        "modes": sorted(modes, key=markup.MODES.index),
        "mode": mode,
        "body": markup.render(reply.text, mode),
        "shortened": len(reply.text) > markup.MAX_SHOWN,
        "tool_calls": [(call.name, markup.best(call.arguments)) for call in reply.parts.tool_calls[:_MOST_PARTS]],
        "choices": [markup.render(text, "text") for text in reply.parts.further_choices[:_MOST_PARTS]],
        "reasoning": reply.parts.reasoning and markup.render(reply.parts.reasoning, "text"),
        "raw": reply.raw and markup.best(reply.raw.body),
        "prompt": _messages(prompt),
        "step": step,
    }


def _messages(prompt: object) -> list[tuple[str, SafeString]]:
    """A prompt as roles and their text. What is not a plain message is shown as JSON."""
    if prompt is None:
        return []
    messages = []
    for message in (prompt if isinstance(prompt, list) else [prompt])[:_MOST_PARTS]:
        node = Node(message)
        plain = node.mapping.keys() == {"role", "content"} and isinstance(node["content"].value, str)
        text = node["content"].text if plain else node.text or jsontext.dump(message, indent=2)
        messages.append((node["role"].text, markup.render(text[: markup.MAX_SHOWN // 10], "text")))
    return messages
