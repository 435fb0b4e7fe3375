"""Names of caches and tokens, which appear in URLs, folder names and logs."""

import re

from django.utils.text import slugify

from cacheapp.core.errors import BadInput

PATTERN = "[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"


# A cache may be named after a folder or an archive, in any script.
_IN_ANY_SCRIPT = r"[^\W_][\w.@-]{0,63}"


def check(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(_IN_ANY_SCRIPT if what == "cache" else PATTERN, name):
        raise BadInput(
            f"{name!r:.80} cannot name a {what}. Use up to 64 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit."
        )
    return name


def suggest(text: str) -> str:
    """A valid name that looks like `text`, with room for a number after it."""
    if re.fullmatch(PATTERN, text) and len(text) < 57:
        return text
    in_ascii, as_written = slugify(text.casefold()), slugify(text.casefold(), allow_unicode=True)
    slug = (in_ascii if len(in_ascii) >= len(as_written) else as_written)[:50].strip("-_")
    return slug if any(map(str.isalpha, slug)) else f"cache-{slug}".rstrip("-")
