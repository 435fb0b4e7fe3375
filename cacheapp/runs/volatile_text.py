"""Tells whether two texts differ only in volatile values, and gives the masks that cover just those."""

import re
from typing import NamedTuple

_DAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_NUMBER = r"\d\d?(?:st|nd|rd|th)?"
_KINDS = (
    ("id", r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
    ("timestamp", r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*"),
    ("timestamp", rf"{_DAY} {_MONTH} +\d\d? \d\d:\d\d:\d\d(?: [A-Z]+)? \d{{4}}"),
    ("date", r"\d{4}-\d\d-\d\d"),
    ("date", rf"(?:{_DAY},? )?{_MONTH} +{_NUMBER},? \d{{4}}"),
    ("date", rf"(?:{_DAY},? )?\b{_NUMBER} (?:of )?{_MONTH},? \d{{4}}"),
    ("date", r"\b\d{1,4}[/.]\d\d?[/.]\d{2,4}\b"),
    ("time of day", r"\b\d\d?:\d\d(?::\d\d[\d.]*| ?[AP]M)(?: ?[AP]M)?"),
    ("time of day", r"\b\d\d:\d\d\b"),
    ("Unix time", r"\b1\d{9}[\d.]*"),
    ("temporary name", r"\btmp[\w.]{6,}"),
    ("temporary name", r"\bpytest-\d+"),
    ("temporary name", r"(?:/tmp|/T|\\Temp)[/\\][\w.-]+"),
    ("random code", r"\b[0-9a-f]{6,}\b"),
    ("random code", r"[_-][0-9a-f]{6,}\b"),
    ("random code", r"\b0x[0-9a-fA-F]{6,}"),
    ("weekday", r"\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"),
    ("name for this machine", r"\b(?:localhost|127\.0\.0\.1)\b"),
    ("local port", r"\b(?:localhost|127\.0\.0\.1):\d+"),
)
_WORDS_BEFORE = re.compile(r"(?:[^\W\d]+[^\w\n]{1,3}){1,2}\Z").search
_LONGEST_OPENING, _YEAR = 10, 366 * 24 * 3600
_SPECIAL = re.compile(r"[\\.^$*+?()[\]{}|]")


class Volatile(NamedTuple):
    """`anchored` also has the words before the value, where the same words come before each that differs."""

    kind: str
    pattern: str
    anchored: str | None
    needs_anchor: bool
    """Whether the text has other values of this kind, which are the same on both sides."""
    was: list[str]
    """The earlier text's values that differ."""

    @property
    def mask(self) -> str | None:
        if self.needs_anchor:
            return self.anchored
        # The pattern of a code also fits any long number in another question.
        return (self.anchored if self.kind == "random code" else None) or self.pattern


def volatile_values(was: str, now: str) -> list[Volatile]:
    """The kinds of value in which alone two texts differ. It is empty if they differ in anything else."""
    found = []
    for kind, pattern in _KINDS:
        old, new = (list(re.finditer(pattern, text)) for text in (was, now))
        pairs = [pair for pair in zip(old, new, strict=False) if pair[0][0] != pair[1][0]]
        if len(old) != len(new) or not pairs or any(_only_look_volatile(kind, a[0], b[0]) for a, b in pairs):
            continue
        before = {
            (words := _WORDS_BEFORE(each.string[max(0, each.start() - 40) : each.start()])) and words[0]
            for pair in pairs
            for each in pair
        }
        anchor = before.pop() if len(before) == 1 else None
        anchored = anchor and _SPECIAL.sub(r"\\\g<0>", anchor) + pattern
        openings = {each.string[: each.start()] for pair in pairs for each in pair}
        if not anchor and len(openings) == 1 and len(opening := openings.pop()) <= _LONGEST_OPENING:
            anchored = "^" + _SPECIAL.sub(r"\\\g<0>", opening) + pattern
        found.append(Volatile(kind, pattern, anchored or None, len(pairs) < len(old), [a[0] for a, _ in pairs]))
        was, now = re.sub(pattern, "", was), re.sub(pattern, "", now)
        if was == now:
            return found
    return []


def _only_look_volatile(kind: str, was: str, now: str) -> bool:
    """A word or a number may be made of hex digits too, and a number of ten digits need be no time."""
    if kind == "Unix time":
        return abs(int(was[:10]) - int(now[:10])) > _YEAR
    both = was.lstrip("_-") + now.lstrip("_-")
    return kind == "random code" and (both.isdigit() or both.isalpha())
