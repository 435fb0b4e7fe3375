"""How two requests differ, how to say that in a line, and which flag would make them the same."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from cacheapp.core import jsontext, secrets, textdiff
from cacheapp.core.prompts import CONVERSATION, INSTRUCTIONS
from cacheapp.runs.outline import Outline

_ABSENT: Any = object()
_QUOTED = 60
_VOLATILE = {
    "id": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "timestamp": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*",
    "date": r"\d{4}-\d\d-\d\d",
    "time of day": r"\b\d\d?:\d\d:\d\d[\d.]*",
    "Unix time": r"\b1\d{9}[\d.]*",
    "hash or id": r"\b[0-9a-f]{16,}\b",
    "temporary name": r"\btmp\w{6,}",
    "weekday": r"\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b",
}
_VOLATILE_FIELD = re.compile(
    r"(?i)(?:metadata|labels|requestMetadata)\b.*|user|safety_identifier|prompt_cache_key"
    r"|(?:.*\.)?(?:user|session|request|trace|run|span)[_-]?id"
).fullmatch


class Difference(NamedTuple):
    """`path` reads as `temperature`, `messages[1].content` or `host`. What is absent on one side is None."""

    path: str
    was: Any
    now: Any

    @property
    def is_text(self) -> bool:
        """Whether both sides are prose, which is compared word by word."""
        are_strings = isinstance(self.was, str) and isinstance(self.now, str)
        return are_strings and (self._is_conversation or max(len(self.was), len(self.now)) > _QUOTED)

    @property
    def size(self) -> float:
        """For ranking. Any change of a setting is smaller than any change of the text."""
        if self.is_text:
            return 1.5 - textdiff.similarity(self.was, self.now)
        return 1.5 if self._is_conversation else 0.4

    def describe(self) -> tuple[str, str | None]:
        """A phrase that is the same for all misses with this cause, and a flag if the difference looks volatile."""
        path, was, now = self
        if path == "host" and (name := str(was).rpartition(":")[0]) and name == str(now).rpartition(":")[0]:
            return f"`host` changed from {was} to {now}", f"--alias {shlex.quote(name)}=local"
        if not self._is_conversation and _VOLATILE_FIELD(path):
            return f"`{path}` differs", f"--ignore {shlex.quote(path)}"
        if isinstance(was, str) and isinstance(now, str) and (kinds := volatile_kinds(was, now)):
            masks = " ".join(f"--mask {shlex.quote(_VOLATILE[kind])}" for kind in kinds)
            flag = masks if self.is_text else f"--ignore {shlex.quote(path)}"
            return f"`{path}` holds another {' and '.join(kinds)}", flag
        if self.is_text:
            return f"`{path}` {_edited(was, now)}", None
        if was is None or now is None:
            change = f"added as {_shown(now)}" if was is None else f"removed, and had been {_shown(was)}"
            return f"`{path}` was {change}", None
        return f"`{path}` changed from {_shown(was)} to {_shown(now)}", None

    @property
    def _is_conversation(self) -> bool:
        return re.split(r"[.\[]", self.path)[0] in CONVERSATION + INSTRUCTIONS and not self.path.startswith("query.")


def differences(was: Outline, now: Outline) -> list[Difference]:
    return list(_compare("", was, now))


def _compare(path: str, was: Any, now: Any) -> Iterator[Difference]:
    if isinstance(was, dict) and isinstance(now, dict):
        if path.endswith("properties") and was.keys() == now.keys() and list(was) != list(now):
            yield Difference(path, list(was), list(now))
        for name in {**now, **was}:
            yield from _compare(f"{path}.{name}" if path else name, was.get(name, _ABSENT), now.get(name, _ABSENT))
    elif isinstance(was, list) and isinstance(now, list):
        yield from _compare_lists(path, was, now)
    elif was != now or type(was) is not type(now):
        yield Difference(path, None if was is _ABSENT else was, None if now is _ABSENT else now)


def _compare_lists(path: str, was: list[Any], now: list[Any]) -> Iterator[Difference]:
    """Items are matched from both ends, so that one put in between is one difference."""
    shorter, tail = min(len(was), len(now)), 0
    while len(was) != len(now) and tail < shorter and was[-1 - tail] == now[-1 - tail]:
        tail += 1
    old, new = was[: len(was) - tail], now[: len(now) - tail]
    for index in range(max(len(old), len(new))):
        one, other = (items[index] if index < len(items) else _ABSENT for items in (old, new))
        yield from _compare(f"{path}[{index}]", one, other)


def volatile_kinds(was: str, now: str) -> list[str]:
    """The kinds of value in which alone two texts differ, if there are such."""
    kinds = []
    for kind, pattern in _VOLATILE.items():
        if re.findall(pattern, was) != re.findall(pattern, now):
            kinds.append(kind)
            was, now = re.sub(pattern, "", was), re.sub(pattern, "", now)
            if was == now:
                return kinds
    return []


def _edited(was: str, now: str) -> str:
    changes = [edit for edit in textdiff.edits(secrets.mask(was), secrets.mask(now)) if edit.is_change]
    if not changes:
        return "holds another credential"
    old, new = changes[0]
    more = f", and {len(changes) - 1:,} more" if len(changes) > 1 else ""
    if old and new:
        return f"has {_quoted(new)} in place of {_quoted(old)}{more}"
    return f"gained {_quoted(new)}{more}" if new else f"lost {_quoted(old)}{more}"


def _quoted(text: str) -> str:
    text = text.strip() or text
    return repr(text[:_QUOTED] + "…" * (len(text) > _QUOTED))


def _shown(value: Any) -> str:
    text = secrets.mask(value if isinstance(value, str) else jsontext.dump(value))
    return _quoted(text) if isinstance(value, str) else text[:_QUOTED] + "…" * (len(text) > _QUOTED)
