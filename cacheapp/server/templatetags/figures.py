"""Filters for figures and for a stranger's text, available in every template."""

import re
import shlex
import time
from collections.abc import Sequence
from datetime import datetime

from django import template
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from cacheapp.audit import hidden
from cacheapp.audit.findings import KINDS
from cacheapp.core import lookup, wording

register = template.Library()

for _wording in (
    wording.counted,
    wording.size,
    wording.compact,
    wording.rate,
    wording.dollars,
    wording.price,
    wording.day,
    wording.minute,
    wording.second,
    wording.duration,
):
    register.filter(_wording)
register.filter(wording.printable)


@register.filter
def number(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


@register.filter
def ago(when: datetime | float) -> SafeString:
    seconds = time.time() - wording.moment(when).timestamp()
    if not -60 < seconds < 7 * 86400:
        text = wording.minute(when)
    elif seconds < 60:
        text = "just now" if seconds < 5 else f"{seconds:.0f} s ago"
    else:
        unit, length = ("min", 60) if seconds < 3600 else ("h", 3600) if seconds < 86400 else ("d", 86400)
        text = f"{seconds // length:.0f} {unit} ago"
    stamp = wording.moment(when).isoformat(timespec="seconds")
    return format_html('<time datetime="{}" title="{}">{}</time>', stamp, wording.minute(when), text)


@register.filter
def severity(code: str) -> str:
    return KINDS[code].severity


@register.filter
def revealed(text: object) -> SafeString:
    """Escaped, with each invisible character shown as a label."""
    pieces = (
        f'<span class="unseen">{escape(piece)}</span>' if is_hidden else escape(piece)
        for piece, is_hidden in hidden.split(str(text))
    )
    return mark_safe("".join(pieces))


@register.filter
def sentence(text: object) -> SafeString:
    """One of our own messages, which may quote a stranger: printable, with what is in backticks as code."""
    return mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(wording.printable(str(text)))))


@register.filter
def command_line(words: Sequence[str]) -> str:
    return wording.printable(shlex.join(words))


@register.filter
def reason(code: str) -> str:
    return lookup.describe(code)
