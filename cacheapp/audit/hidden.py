"""Characters that hide text from a reader, and how to show them."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

# The flags of England, Scotland and Wales are a black flag, a code in tag characters, and an end mark.
# Only those and two that phones also draw pass: a row of made-up codes can spell a message.
_FLAG_CODES = (
    "".join(chr(0xE0000 + ord(letter)) for letter in code) for code in ("gbeng", "gbsct", "gbwls", "ustx", "usca")
)
_FLAG = f"\U0001f3f4(?:{'|'.join(_FLAG_CODES)})\U000e007f"
_TAGS = "[\U000e0000-\U000e007f]"
_HIDING = re.compile(f"{_FLAG}|({_TAGS}+|[\u202d\u202e])")
# Joiners and direction marks are left alone: emoji and Persian need them.
_INVISIBLE = re.compile(
    f"{_FLAG}|({_TAGS}+|([\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u00ad\u200b\u202a-\u202e\u2060-\u2069\ufeff])\\2*+)"
)
_MOST_LABELS = 1_000


def find(text: str) -> str | None:
    """The first run of tag characters or override of text direction."""
    # Many times faster than the pattern. In UTF-8, every tag character starts with these two bytes.
    if text.isascii() or not ("\u202d" in text or "\u202e" in text or b"\xf3\xa0" in text.encode(errors="ignore")):
        return None
    return next((match[1] for match in _HIDING.finditer(text) if match[1]), None)


def describe(run: str) -> str:
    if run[0] >= "\U000e0000":
        spelled = "".join(chr(ord(tag) - 0xE0000) for tag in run)
        return "hidden: " + "".join(filter(str.isprintable, spelled))
    return f"U+{ord(run[0]):04X}" + (f" ×{len(run):,}" if len(run) > 1 else "")


def split(text: str) -> Iterator[tuple[str, bool]]:
    """`text` in pieces: (visible text, False) and (a description of what is not visible, True)."""
    done = 0
    for match in islice((each for each in _INVISIBLE.finditer(text) if each[1]), _MOST_LABELS):
        yield text[done : match.start()], False
        yield describe(match[1]), True
        done = match.end()
    # Labels are many times longer than what they stand for, so any further ones are a single mark each.
    yield _INVISIBLE.sub(lambda match: "\ufffd" if match[1] else match[0], text[done:]), False


def reveal(text: str, quote: Callable[[str], str] = str) -> str:
    """`quote` is applied to each description, which spells out text that nothing has escaped yet."""
    return "".join(f"⟦{quote(piece)}⟧" if hidden else piece for piece, hidden in split(text))
