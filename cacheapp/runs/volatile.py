"""The three flags that take volatile values out of a key: `ignore`, `mask` and `alias`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import KeptRequest
from cacheapp.providers import requests
from cacheapp.providers.requests import Target
from cacheapp.runs.record import RunFlags

_FIELD = re.compile(r"(?:[^.\[\]]+(?:\[(?:\d+|\*)\])*(?:\.(?!$)|$))+").fullmatch
_STEP = re.compile(r"\[(\d+)\]|([^.\[\]]+)")
_NAME = re.compile(r"[\w.-]+", re.ASCII).fullmatch

Steps = tuple[str | int, ...]


class Mask(Protocol):
    def sub(self, replacement: str, text: str, /) -> str: ...


class KeyParts(NamedTuple):
    """What a key covers, beside the draw."""

    target: Target
    headers: dict[str, list[str]]
    fields: dict[str, Any]
    alias: str | None = None

    def key(self, draw: int) -> str:
        return requests.key(self.target.keyed, self.headers, draw, self.fields)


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
    """Changes what a key covers, and never what is sent."""

    def __init__(
        self,
        ignore: Iterable[str] = (),
        mask: Iterable[str] = (),
        alias: Mapping[str, str] | None = None,
        compile: Callable[[str], Mask] = re.compile,
    ) -> None:
        self.ignore, self.mask, self.alias = list(ignore), list(mask), dict(alias or {})
        self._steps = {field: _steps(field) for field in self.ignore}
        self._hosts = {parse_host(host): host for host in self.alias}
        for name in self.alias.values():
            if not _NAME(name):
                raise BadInput(f"The alias {name!r:.40} must be a plain name, such as local.")
        try:
            self._masks = {pattern: compile(pattern) for pattern in self.mask}
        except re.error as error:
            raise BadInput(f"The mask {error.pattern!r:.80} is not a regular expression: {error}.") from None
        self.unused = {*self.ignore, *self.mask, *self.alias}
        """The rules that no call has matched so far."""

    def __bool__(self) -> bool:
        return bool(self.ignore or self.mask or self.alias)

    def apply(self, parts: KeyParts, used: set[str] | None = None) -> KeyParts:
        """The parts without what is volatile. `parts.fields` is spoilt. `used` collects the rules that matched."""
        used, target = set() if used is None else used, parts.target
        outside: dict[str, dict[str, Any]] = {"query": dict(target.query), "headers": dict(parts.headers)}
        for field, steps in self._steps.items():
            if _drop(parts.fields, steps) | _drop(outside, steps):
                used.add(field)
        query = [(name, self._masked(value, used)) for name, value in target.query if name in outside.get("query", ())]
        target = replace(target, query=query)
        # An earlier run's alias still holds where this run gives the name to another address.
        alias = parts.alias if parts.alias in self.alias.values() else None
        if host := self._hosts.get((target.host or "", target.port)) or self._hosts.get((target.host or "", None)):
            alias = self.alias[host]
            used.add(host)
        if alias:
            target = replace(target, scheme="https", host=alias.lower(), port=443)
        return KeyParts(target, outside.get("headers", {}), self._masked(parts.fields, used), alias)

    def apply_to_kept(self, kept: KeptRequest, fields: dict[str, Any] | None = None) -> KeyParts:
        try:
            target = requests.target(kept.url)
        except ValueError:
            target = requests.target("")
        parts = KeyParts(target, {name: [value] for name, value in kept.headers}, fields or kept.fields(), kept.alias)
        return self.apply(parts) if self else parts

    def _masked(self, value: Any, used: set[str]) -> Any:
        if not self._masks:
            return value
        if isinstance(value, str):
            for pattern, mask in self._masks.items():
                if (masked := mask.sub("", value)) != value:
                    used.add(pattern)
                    value = masked
        elif isinstance(value, list):
            return [self._masked(item, used) for item in value]
        elif isinstance(value, dict):
            return {name: self._masked(item, used) for name, item in value.items()}
        return value


def _steps(field: str) -> Steps:
    if not _FIELD(field):
        raise BadInput(f"{field!r:.80} is not a field, such as metadata.user_id or messages[0].name.")
    return tuple(int(index) if index else name for index, name in _STEP.findall(field.replace("[*]", "")))


def _drop(value: Any, steps: Steps) -> bool:
    """Remove a field, and an object that it leaves empty. A name is looked for in every item of a list."""
    step, rest = steps[0], steps[1:]
    if isinstance(value, list) and isinstance(step, str):
        return any([_drop(item, steps) for item in value])  # noqa: C419
    if isinstance(value, list) and isinstance(step, int) and step < len(value):
        if rest:
            return _drop(value[step], rest)
        value[step] = None
        return True
    if not isinstance(value, dict) or step not in value or (rest and not _drop(value[step], rest)):
        return False
    if not rest or value[step] == {}:
        del value[step]
    return True


NO_RULES = KeyRules()


def stored_rules(flags: RunFlags) -> KeyRules:
    """The rules of a recorded run. Its masks are a stranger's, so they run on an engine that takes linear time."""
    try:
        return KeyRules(flags.ignore[:100], flags.mask[:100], flags.alias, compile=_bounded_mask)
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
