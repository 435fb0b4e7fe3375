"""Which globals an honest cache names, and the inert stand-ins for them and their instances."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cacheapp.core.errors import Unusable

PRIVATE = "__pydantic_private__"
"""The field for what an object keeps beside its data, such as headers and keys."""

# A dotted name walks from a module to anything that it imports, and a lower-case one is a function.
_CLASS_NAME = re.compile("[A-Z][A-Za-z0-9]*[a-z][A-Za-z0-9]*").fullmatch
_MODULE_NAME = re.compile(r"_?[a-z]\w*(\._?[a-z]\w*)*", re.ASCII).fullmatch
_STANDARD_VALUES = frozenset(
    {
        *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
        "builtins.frozenset",
        "builtins.set",
        "collections.OrderedDict",
        "decimal.Decimal",
    }
)


class Recipe(NamedTuple):
    """The one way in which a global may be called, and its result given a state."""

    accepts_arguments: Callable[[tuple[Any, ...]], bool]
    accepts_state: Callable[[Any], bool]
    value: Callable[["Instance"], Any]
    holds_numbers: bool = False
    """Whether the bytes that it is given are numbers, and so not searched as text."""


@dataclass(frozen=True, slots=True)
class Global:
    name: str
    may_be_called: bool
    recipe: Recipe | None = None


@dataclass(eq=False, slots=True)
class Instance:
    made_by: Global
    arguments: tuple[Any, ...]
    fields: dict[str, Any] = field(default_factory=dict)
    state: Any = None


@dataclass(frozen=True, slots=True)
class Expected:
    """`packages` hold a library's data classes, which every release adds to.

    So any class in them is expected, but only as pickle restores data: made empty, and then given
    its fields. Only the standard value types and `enums` may be called, since a call runs code.
    `arrays` allows NumPy's `.npy` bytes behind a persistent id, and `recipes` allow further calls, by name.
    """

    packages: tuple[str, ...] = ()
    enums: frozenset[str] = frozenset()
    arrays: bool = False
    recipes: Mapping[str, Recipe] = field(default_factory=dict)

    def resolve(self, module: str, name: str) -> Global:
        full = f"{module}.{name}"
        if "." not in name and (full in _STANDARD_VALUES or full in self.enums):
            return Global(full, may_be_called=True)
        if "." not in name and full in self.recipes:
            return Global(full, may_be_called=False, recipe=self.recipes[full])
        in_package = any(module == package or module.startswith(f"{package}.") for package in self.packages)
        if in_package and _MODULE_NAME(module) and _CLASS_NAME(name):
            return Global(full, may_be_called=False)
        raise Unusable(f"Loading it would import {full:.200}, which this format has no use for.", "code")
