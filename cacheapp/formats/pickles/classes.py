"""Which globals an honest cache names, and the inert stand-ins for them and their instances."""

import re
from dataclasses import dataclass, field
from typing import Any

from cacheapp.core.errors import Unusable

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


@dataclass(frozen=True, slots=True)
class Global:
    name: str
    may_be_called: bool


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
    `arrays` allows NumPy's `.npy` bytes behind a persistent id.
    """

    packages: tuple[str, ...] = ()
    enums: frozenset[str] = frozenset()
    arrays: bool = False

    def resolve(self, module: str, name: str) -> Global:
        full = f"{module}.{name}"
        if "." not in name and (full in _STANDARD_VALUES or full in self.enums):
            return Global(full, may_be_called=True)
        in_package = any(module == package or module.startswith(f"{package}.") for package in self.packages)
        if in_package and _MODULE_NAME(module) and _CLASS_NAME(name):
            return Global(full, may_be_called=False)
        raise Unusable(f"Loading it would import {full:.200}, which this format has no use for.", "code")
