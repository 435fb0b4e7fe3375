"""A reply as text, Markdown or formatted JSON. None of them lets it run, load or hide anything."""

import re
from collections.abc import Sequence
from typing import Any

from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.data import JsonLexer

from cacheapp.audit import hidden
from cacheapp.core import jsontext
from cacheapp.server.templatetags.figures import revealed

MODES = ("text", "markdown", "json")
MAX_SHOWN = 500_000
_FORMATTED_UNASKED, _MAX_FORMATTED = 50_000, 200_000

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[{]\s*[\]}]|[^\s"\[\]{},:]+|\S')


def modes_for(text: str) -> list[str]:
    """The ways to show a text, the best first. Markdown is never first: it can leave text out."""
    if len(text) <= MAX_SHOWN and text.lstrip().startswith(("{", "[")) and jsontext.parses(text):
        return ["json", "text"] if len(text) <= _FORMATTED_UNASKED else ["text", "json"]
    return ["text", "markdown"]


def best(text: str) -> SafeString:
    return render(text, modes_for(text)[0])


def render(text: str, mode: str) -> SafeString:
    """HTML for a text, of a size in proportion to it. What is cut, or cannot be formatted, says so."""
    formatter = {"markdown": _as_markdown, "json": _as_json}.get(mode)
    if formatter and len(text) <= _MAX_FORMATTED and (formatted := formatter(text)):
        return formatted
    notes = ["Formatted, this would be too large, so it is shown as text."] * (mode != "text")
    notes += [f"Only the first {MAX_SHOWN:,} of {len(text):,} characters are shown. An export has all."] * (
        len(text) > MAX_SHOWN
    )
    shown = format_html('<div class="plain" dir="auto">{}</div>', revealed(text[:MAX_SHOWN]))
    return shown + format_html_join("", '<p class="banner">{}</p>', zip(notes))


def _as_markdown(text: str) -> SafeString | None:
    tokens, room = _markdown.parse(hidden.reveal(text)), _most_html(text)
    # A reference that is used many times repeats its address, and a table fills in its missing cells.
    for token in (each for block in tokens for each in (block, *(block.children or ()))):
        if (room := room - 10 - 2 * sum(len(str(value)) for value in token.attrs.values())) < 0:
            return None
    # Once for what the text holds, and once for what entities such as &#x202e; spell.
    html = hidden.reveal(_markdown.renderer.render(tokens, _markdown.options, {}), quote=escape)
    return format_html('<div class="markdown" dir="auto">{}</div>', mark_safe(html))


def _as_json(text: str) -> SafeString | None:
    if len(laid_out := _indented(text)) > _most_html(text) // 4:
        return None
    html = highlight(hidden.reveal(jsontext.with_letters(laid_out)), JsonLexer(), HtmlFormatter(nowrap=True))
    return format_html('<pre class="json">{}</pre>', mark_safe(html))


def _most_html(text: str) -> int:
    return 20 * len(text) + 5_000


def _indented(text: str) -> str:
    """Laid out token by token. Parsing and dumping would drop a repeated key, and respell numbers."""
    pieces, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in "[{") - (token in "]}")
        margin = "\n" + "  " * depth
        after = {"[": margin, "{": margin, ",": margin, ":": " "}.get(token, "")
        pieces.append(f"{margin if token in ']}' else ''}{token}{after}")
    return "".join(pieces)


def _image(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    image = tokens[index]
    return format_html('<span class="image">image: {} ({})</span>', image.content, image.attrGet("src"))


def _link(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Only a link to another site stays one: a reply must not be able to point at this server's own routes."""
    target = str(tokens[index].attrGet("href"))
    if not target.lower().startswith(("http://", "https://")):
        return "<a>"
    return format_html('<a href="{0}" title="{0}" rel="noreferrer nofollow" hx-boost="false">', target)


def _cell(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """The Content-Security-Policy allows no inline style, so alignment becomes a class."""
    side = str(tokens[index].attrGet("style") or "").removeprefix("text-align:")
    return format_html('<{} class="{}">', tokens[index].tag, side)


_markdown = MarkdownIt("js-default", {"maxNesting": 20})
for _rule, _function in {"image": _image, "link_open": _link, "th_open": _cell, "td_open": _cell}.items():
    _markdown.add_render_rule(_rule, _function)
