"""How two requests differ, how to say that in a line, and which flag would make them the same."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cacheapp.core import jsontext, secrets, textdiff
from cacheapp.core.conversation import CONVERSATION, INSTRUCTIONS
from cacheapp.core.jsontext import Node
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.outline import Outline
from cacheapp.runs.volatile import names_content
from cacheapp.runs.volatile_text import Volatile, volatile_values

_ABSENT: Any = object()
_QUOTED = 60
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_RESULTS = ("role", "tool"), ("type", "function_call_output")
_dump = json.JSONEncoder(sort_keys=True).encode
# Any other order may matter, as that of options to choose from or of texts to rank does.
_HAS_NO_ORDER = re.compile(
    r"(?i)(?:.*\.)?(?:tools|functions|function_?declarations|required|enum|stop|stop_?sequences|include|tags|betas)"
).fullmatch
_VOLATILE_FIELD = re.compile(
    r"(?i)(?!.*\.properties\.)(?:(?:metadata|requestMetadata)\b.*|labels\..*|user|safety_identifier|prompt_cache_key"
    r"|(?:.*\.)?(?:user|session|request|trace|run|span)[_-]?id)"
).fullmatch
# A header is part of a key only if it changes the reply.
_CHOOSES_THE_MODEL = re.compile(r"(?i)^headers\.|model|lora|adapter|deployment|checkpoint|revision|version|seed").search
_RESULT_LABELS = "tool_call_id", "tool_use_id", "call_id", "toolUseId", "id", "tool_name", "name"


@dataclass(frozen=True, slots=True)
class Difference:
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
        """For ranking. Any change of a setting, or of an id alone, is smaller than any change of the text."""
        if self.is_text:
            if len(self.now) <= _QUOTED and self.volatile_values():
                return 0.4
            return 1.5 - textdiff.similarity(self.was, self.now)
        return 1.5 if self._is_conversation else 0.4

    def blanked(self) -> "Difference":
        blanker, name = secrets.Blanker(), self.path.rpartition(".")[2]

        def side(value: Any) -> Any:
            is_named = isinstance(value, str) and secrets.is_secret(name, value, in_url=self.path.startswith("query."))
            return secrets.BLANK if is_named else blanker.json(value)

        return Difference(self.path, side(self.was), side(self.now))

    def rules(self) -> RunFlags | None:
        """The narrowest rules that make both sides alike, if the difference looks volatile."""
        path, was, now = self.path, self.was, self.now
        if path == "host":
            (one, _, port), (other, _, other_port) = str(was).rpartition(":"), str(now).rpartition(":")
            if not (one and (one == other or {one, other} <= {*_LOOPBACK})):
                return None
            return RunFlags(alias=dict.fromkeys([was, now] if port == other_port else [one, other], "local"))
        if isinstance(was, list) and isinstance(now, list):
            return RunFlags(unordered=[path]) if _HAS_NO_ORDER(path) or _are_labelled_results(now) else None
        if not self._is_conversation and _VOLATILE_FIELD(path):
            return RunFlags(ignore=[path])
        masks = [each.mask for each in self.volatile_values()]
        if not (masks and all(masks)):
            return None
        if path.startswith("query."):
            return RunFlags(ignore=[path])
        return RunFlags(mask_in={path: list(filter(None, masks))}) if path != "path" else None

    def volatile_values(self) -> list[Volatile]:
        if names_content(self.path) or _CHOOSES_THE_MODEL(self.path):
            return []
        return volatile_values(self.was, self.now) if isinstance(self.was, str) and isinstance(self.now, str) else []

    def describe(self) -> tuple[str, str | None]:
        """A phrase that is the same for all misses with this cause, and a flag if the difference looks volatile."""
        shown, rules = self.blanked(), self.rules()
        path, was, now = shown.path, shown.was, shown.now
        if rules:
            flag, kinds = (
                " ".join(map(shlex.join, rules.rules)),
                dict.fromkeys(each.kind for each in self.volatile_values()),
            )
            if rules.alias:
                return f"`host` changed from {was} to {now}", flag
            if rules.unordered:
                return f"`{path}` has the same items in another order", flag
            is_named = not self._is_conversation and _VOLATILE_FIELD(path)
            return f"`{path}` differs" if is_named else f"`{path}` holds another {' and '.join(kinds)}", flag
        if path.endswith(".sha256") and was and now:
            return f"the uploaded `{path.removesuffix('.sha256')}` has other content", None
        if self.is_text:
            return f"`{path}` {_edited(was, now)}", None
        if was is None or now is None:
            change = f"added as {_shown(now)}" if was is None else f"removed, and had been {_shown(was)}"
            return f"`{path}` was {change}", None
        return f"`{path}` changed from {_shown(was)} to {_shown(now)}", None

    @property
    def _is_conversation(self) -> bool:
        return re.split(r"[.\[]", self.path)[0] in CONVERSATION + INSTRUCTIONS and not self.path.startswith("query.")


def _are_labelled_results(items: list[Any]) -> bool:
    """Whether these are results of tools that each say which call they answer. Otherwise their order says that."""
    labels = set()
    for each in Node(items):
        result = each["toolResult"] or each["functionResponse"]
        if result or each["role"].text == "tool" or each["type"].text in ("tool_result", "function_call_output"):
            labels.add(next(filter(None, ((result or each)[name].text for name in _RESULT_LABELS)), None))
    return len(labels - {None}) == len(items)


def differences(was: Outline, now: Outline) -> list[Difference]:
    return list(_compare("", was, now))


def _compare(path: str, was: Any, now: Any) -> Iterator[Difference]:
    if isinstance(was, dict) and isinstance(now, dict):
        if path.endswith("properties") and was.keys() == now.keys() and list(was) != list(now):
            yield Difference(path, list(was), list(now))
        is_another_upload = "sha256" in was and "sha256" in now and was["sha256"] != now["sha256"]
        for name in ["sha256"] if path and is_another_upload else {**now, **was}:
            yield from _compare(f"{path}.{name}" if path else name, was.get(name, _ABSENT), now.get(name, _ABSENT))
    elif isinstance(was, list) and isinstance(now, list):
        yield from _compare_lists(path, was, now)
    elif was != now or type(was) is not type(now):
        yield Difference(path, None if was is _ABSENT else was, None if now is _ABSENT else now)


def _compare_lists(path: str, was: list[Any], now: list[Any]) -> Iterator[Difference]:
    """Items are matched from both ends, so that one put in between is one difference."""
    if len(was) == len(now) and (reordered := _reordered(path, was, now)):
        yield reordered[0]
        was = reordered[1]
    shorter, tail = min(len(was), len(now)), 0
    while len(was) != len(now) and tail < shorter and was[-1 - tail] == now[-1 - tail]:
        tail += 1
    old, new = was[: len(was) - tail], now[: len(now) - tail]
    for index in range(max(len(old), len(new))):
        one, other = (items[index] if index < len(items) else _ABSENT for items in (old, new))
        yield from _compare(f"{path}[{index}]", one, other)


def _reordered(path: str, was: list[Any], now: list[Any]) -> tuple[Difference, list[Any]] | None:
    """Where the same items come in another order: that difference, and the old list in the new order.

    In a conversation, only the results of tools may change places.
    """
    is_turns = any(isinstance(item, dict) and ("role" in item or "call_id" in item) for item in now)
    for name, value in _RESULTS if is_turns else [("", "")]:
        places = [place for place, item in enumerate(now) if not name or Node(item)[name].text == value]
        old, new = ([items[place] for place in places] for items in (was, now))
        if old != new and sorted(map(_dump, old)) == sorted(map(_dump, new)) and not _is_numbers(new):
            moved = [now[place] if place in places else item for place, item in enumerate(was)]
            return Difference(f"{path}[{name}={value}]" if name else path, old, new), moved
    return None


def _is_numbers(items: list[Any]) -> bool:
    return all(isinstance(item, int | float) for item in items)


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
