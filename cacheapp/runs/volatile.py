"""The rules that make requests alike though their volatile values differ: ignore, mask, unordered and alias."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Context, KeptRequest
from cacheapp.providers import requests
from cacheapp.providers.requests import Target
from cacheapp.runs.flags import RunFlags

_FIELD = re.compile(r"(?:[^.\[\]]+(?:\[(?:\d+|\*|\w+=[\w.-]+)\])*(?:\.(?!$)|$))+").fullmatch
_STEP = re.compile(r"\[(\d+)\]|\[(\w+)=([\w.-]+)\]|([^.\[\]]+)")
_NAME = re.compile(r"[\w.-]+", re.ASCII).fullmatch
_MOST_RULES = 300

names_content = re.compile(
    r"(?i)(?!.*\.(?:response|args|input|toolResult)\.)(?:.*\.)?"
    r"(?:sha256|(?:input_)?file_?ids?|input_?config\.file_?name|input_files|vector_store_ids|\w*ur[il]s?"
    r"|(?:image|audio|video)s?(?:_data|_path)?|previous_\w+_id|cached_?content"
    r"|(?:conversation|container|agent|voice)(?:[_.]id)?|prompt\.id|custom_id|metadata\.key)(?:\[\d+\])?"
).fullmatch
"""Whether a field stands for what the model is given, or labels a reply, though it may look like a random code."""

Steps = tuple[str | int | tuple[str, str], ...]
"""Names, places in a list, and conditions such as `[role=tool]`, which choose some items of a list."""


class Mask(Protocol):
    def sub(self, replacement: str, text: str, /) -> str: ...


class KeyParts(NamedTuple):
    """What a key covers, beside the draw."""

    target: Target
    headers: dict[str, list[str]]
    fields: dict[str, Any]
    alias: str | None = None

    def key(self, draw: int, context: Context = ()) -> str:
        return requests.key(self.target.keyed, self.headers, draw, self.fields, context)


def parse_host(text: str) -> tuple[str, int | None]:
    """Read `HOST[:PORT]`. A whole URL is taken too."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"//{text.strip()}")
        if parts.hostname and not re.search(r"[\s=]", parts.hostname):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise BadInput(f"{text!r:.80} is not a host, such as llm.example.org or 127.0.0.1:8431.")


class KeyRules:
    """Widens which entries may answer a request. It changes neither what is sent nor the key of a new entry."""

    def __init__(self, flags: RunFlags, compile: Callable[[str], Mask] = re.compile) -> None:
        self.flags, self.alias = flags, flags.alias
        self._steps = {field: _steps(field) for field in (*flags.ignore, *flags.unordered, *flags.mask_in)}
        self._hosts = {parse_host(host): host for host in self.alias}
        for name in self.alias.values():
            if not _NAME(name):
                raise BadInput(f"The alias {name!r:.40} must be a plain name, such as local.")
        try:
            self._masks = {each: compile(each) for each in chain(flags.mask, *flags.mask_in.values())}
        except re.error as error:
            raise BadInput(f"The mask {error.pattern!r:.80} is not a regular expression: {error}.") from None
        self.unused = {*flags.ignore, *flags.unordered, *self._masks, *self.alias}
        """The rules that no call has matched so far."""
        self._has_rules = bool(self.unused)

    def __bool__(self) -> bool:
        return self._has_rules

    def alias_of(self, target: Target) -> str | None:
        host = self._hosts.get((target.host or "", target.port)) or self._hosts.get((target.host or "", None))
        return host and self.alias[host]

    def apply(self, parts: KeyParts, used: set[str] | None = None) -> KeyParts:
        """The parts without what is volatile. `parts.fields` is spoilt. `used` collects the rules that matched."""
        used, target, flags = set() if used is None else used, parts.target, self.flags
        outside: dict[str, dict[str, Any]] = {"query": dict(target.query), "headers": dict(parts.headers)}
        for field, patterns in flags.mask_in.items():
            for holder, name in _places(parts.fields, self._steps[field]):
                holder[name] = self._masked(holder[name], patterns, used)
        for field in flags.ignore:
            if _drop(parts.fields, self._steps[field]) | _drop(outside, self._steps[field]):
                used.add(field)
        # A mask for dates would otherwise take one snapshot of a model for another.
        fields = {
            name: value if name == "model" else self._masked(value, flags.mask, used, name)
            for name, value in parts.fields.items()
        }
        # Inner lists come first, since their order decides that of the items that hold them.
        for field in sorted(flags.unordered, key=lambda field: -len(self._steps[field])):
            used.update([field] * _sort(fields, self._steps[field]))
        query = [(name, self._masked(value, flags.mask, used)) for name, value in target.query]
        target = replace(target, query=[pair for pair in query if pair[0] in outside.get("query", ())])
        used.update(
            host for (name, port), host in self._hosts.items() if name == target.host and port in (None, target.port)
        )
        # An earlier run's alias still holds where this run gives the name to another address.
        if alias := self.alias_of(target) or (parts.alias if parts.alias in self.alias.values() else None):
            target = replace(target, scheme="https", host=alias.lower(), port=443)
        return KeyParts(target, outside.get("headers", {}), fields, alias)

    def apply_to_kept(self, kept: KeptRequest, fields: dict[str, Any] | None = None) -> KeyParts:
        try:
            target = requests.target(kept.url)
        except ValueError:
            target = requests.target("")
        parts = KeyParts(target, {name: [value] for name, value in kept.headers}, fields or kept.fields(), kept.alias)
        return self.apply(parts) if self else parts

    def _masked(self, value: Any, patterns: list[str], used: set[str], path: str = "") -> Any:
        """A mask for codes must not take one file for another. Of a link to one, it covers only the query."""
        if not patterns:
            return value
        if isinstance(value, str) and names_content(path):
            spared, mark, query = value.partition("?")
            return spared + mark + self._masked(query, patterns, used)
        if isinstance(value, str):
            for pattern in patterns:
                if (masked := self._masks[pattern].sub("", value)) != value:
                    used.add(pattern)
                    value = masked
        elif isinstance(value, list):
            return [self._masked(item, patterns, used, path) for item in value]
        elif isinstance(value, dict):
            return {name: self._masked(item, patterns, used, f"{path}.{name}") for name, item in value.items()}
        return value


def _steps(field: str) -> Steps:
    if not _FIELD(field):
        raise BadInput(f"{field!r:.80} is not a field, such as metadata.user_id or messages[role=system].content.")
    found = _STEP.findall(field.replace("[*]", ""))
    return tuple(int(index) if index else name or (label, wanted) for index, label, wanted, name in found)


def _places(value: Any, steps: Steps) -> Iterator[tuple[Any, Any]]:
    """Each object or list that holds the field, with its name or place there. A name is looked for in every item."""
    step, rest = steps[0], steps[1:]
    names: list[Any] = []
    if isinstance(value, list) and isinstance(step, str):
        for item in value:
            yield from _places(item, steps)
    elif isinstance(value, list) and isinstance(step, tuple):
        names = [place for place, item in enumerate(value) if Node(item)[step[0]].text == step[1]]
    elif (isinstance(value, list) and isinstance(step, int) and step < len(value)) or (
        isinstance(value, dict) and step in value
    ):
        names = [step]
    for name in names:
        yield from _places(value[name], rest) if rest else [(value, name)]


def _sort(fields: Any, steps: Steps) -> bool:
    """Put a list in order, or with a condition only those of its items. Returns whether there was such a list."""
    chosen = steps[-1:] if isinstance(steps[-1], tuple) else ()
    lists = [holder[name] for holder, name in _places(fields, steps[: len(steps) - len(chosen)])]
    for items in (each for each in lists if isinstance(each, list)):
        places = [place for _, place in _places(items, chosen)] if chosen else range(len(items))
        ordered = sorted((items[place] for place in places), key=lambda item: json.dumps(item, sort_keys=True))
        for place, item in zip(places, ordered, strict=True):
            items[place] = item
    return any(isinstance(each, list) for each in lists)


def _drop(value: Any, steps: Steps) -> bool:
    """Remove a field, and an object that it leaves empty. A name is looked for in every item of a list."""
    step, rest = steps[0], steps[1:]
    if isinstance(value, list) and isinstance(step, str):
        return any([_drop(item, steps) for item in value])  # noqa: C419
    if isinstance(value, list):
        places = [place for _, place in _places(value, steps[:1])]
        for place in () if rest else places:
            value[place] = None
        return any([_drop(value[place], rest) for place in places]) if rest else bool(places)  # noqa: C419
    if not isinstance(value, dict) or step not in value or (rest and not _drop(value[step], rest)):
        return False
    if not rest or value[step] == {}:
        del value[step]
    return True


NO_RULES = KeyRules(RunFlags())


def stored_rules(flags: RunFlags) -> KeyRules:
    """The rules of a recorded run. Its masks are a stranger's, so they run on an engine that takes linear time."""
    try:
        return KeyRules(flags, compile=_bounded_mask) if len(flags.rules) <= _MOST_RULES else NO_RULES
    except BadInput:
        return NO_RULES


def _bounded_mask(pattern: str) -> Mask:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return _Re2Mask(re2.compile(pattern, options))
    except re2.error:
        # It has no look-around and no back-reference. What such a mask covers shows as a difference.
        return _Re2Mask(None)


class _Re2Mask(NamedTuple):
    pattern: Any

    def sub(self, replacement: str, text: str, /) -> str:
        return str(self.pattern.sub(replacement, Node(text).text)) if self.pattern else text
