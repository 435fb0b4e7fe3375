"""Names of caches and tokens, which appear in URLs, folder names and logs."""

import re

from django.utils.text import slugify

from cacheapp.core.errors import BadInput

PATTERN = "[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"


def check(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(PATTERN, name):
        raise BadInput(
            f"{name!r:.80} cannot name a {what}. Use up to 64 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit."
        )
    return name


def suggest(text: str) -> str:
    """A valid name that looks like `text`, with room for a number after it."""
    if re.fullmatch(PATTERN, text) and len(text) < 57:
        return text
    slug = slugify(text.casefold())[:50].strip("-")
    # Of a name in another script, only its digits would be left.
    return slug if re.search("[a-z]", slug) else f"cache-{slug}".rstrip("-")
