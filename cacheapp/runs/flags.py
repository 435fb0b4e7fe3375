"""The flags of a run, as its record has them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from cacheapp.core import secrets
from cacheapp.core.jsontypes import Label

_USER = re.compile(r"(?<![^/])[^/]*@").sub
_LISTS = ("host", "passed", "header", "ignore", "mask", "unordered")


@dataclass(frozen=True, slots=True)
class RunFlags:
    offline: bool = False
    refresh: bool = False
    one_draw: bool = False
    no_prompts: bool = False
    host: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    mask: list[str] = field(default_factory=list)
    alias: Mapping[str, str] = field(default_factory=dict)
    mask_in: Mapping[str, list[str]] = field(default_factory=dict)
    unordered: list[str] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    """The hosts that it leaves alone."""
    replicate: Label | None = None
    """As it was given or found. It is blank for none."""
    continues: Label | None = None
    """The id of the run whose counts it goes on from."""
    replay: Label | None = None
    """The id of the run that it replays. Such a run is offline, so no record has this."""

    @property
    def rules(self) -> list[tuple[str, ...]]:
        """What widens the entries that it may be served, each as the words of its flag."""
        simple = [(f"--{name}", each) for name in ("ignore", "mask", "unordered") for each in getattr(self, name)]
        within = [("--mask-in", name, each) for name, patterns in self.mask_in.items() for each in patterns]
        return [*simple, *within, *(("--alias", f"{host}={name}") for host, name in self.alias.items())]

    def arguments(self) -> list[str]:
        """The flags of `cacheapp run` that give a rerun the same keys and draws, but for the replicate."""
        given = [*(("--host", each) for each in self.host), *(("--header", each) for each in self.header), *self.rules]
        given += [("--pass", each) for each in self.passed]
        given += [("--continue", self.continues)] if self.continues else []
        words = (word for flag in given for word in (["=".join(flag)] if len(flag) == 2 else flag))
        return [*["--one-draw"] * self.one_draw, *words]

    def with_rules_of(self, other: "RunFlags") -> Self:
        """These flags, and the other's hosts, headers and rules. Where both name a host, this one's alias holds."""
        lists: Any = {name: list(dict.fromkeys([*getattr(other, name), *getattr(self, name)])) for name in _LISTS}
        fields = {**other.mask_in, **self.mask_in}
        within = {
            name: [*dict.fromkeys([*other.mask_in.get(name, ()), *self.mask_in.get(name, ())])] for name in fields
        }
        return replace(self, **lists, mask_in=within, alias={**other.alias, **self.alias})

    def without_secrets(self) -> Self:
        """As a record has them. A host may have been given as a URL with a password, and a mask may be a key."""
        alias = {_USER("", host): name for host, name in self.alias.items()}
        hosts, masks = [_USER("", host) for host in self.host], secrets.blank_command(self.mask)
        within = {name: secrets.blank_command(patterns) for name, patterns in self.mask_in.items()}
        return replace(
            self, passed=[_USER("", host) for host in self.passed], host=hosts, mask=masks, alias=alias, mask_in=within
        )

    def to_json(self) -> dict[str, Any]:
        unsaid: dict[str, object] = {"mask_in": {}, "unordered": [], "header": [], "passed": []}
        given = asdict(self.without_secrets()).items()
        return {name: value for name, value in given if value is not None and value != unsaid.get(name)}
