"""Which entries are meant: a search and facets, as they appear in a URL."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel

from cacheapp.core.errors import BadInput
from cacheapp.server.index.rows import Facets
from cacheapp.server.index.terms import MAX_QUERY
from cacheapp.server.problems import validated

NONE = "(none)"
"""The value of a facet for entries that have none, since an empty parameter means no filter."""

_EPOCH = date(1970, 1, 1)


def _day(text: str) -> int:
    try:
        return (date.fromisoformat(text) - _EPOCH).days
    except ValueError:
        raise BadInput(f"{text!r:.40} is not a date such as 2026-01-31.") from None


def _date(text: str) -> str:
    _day(text or "1970-01-01")
    return text


def _search(text: str) -> str:
    if len(text := text.replace("\0", " ").strip()) > MAX_QUERY:
        raise BadInput(f"The search is longer than the limit of {MAX_QUERY} characters.")
    return text


class Filter(BaseModel, frozen=True):
    q: Annotated[str, AfterValidator(_search)] = ""
    model: str = ""
    finish_reason: str = ""
    key_kind: Literal["", "current", "legacy"] = ""
    finding: str = ""
    stored_by: str = ""
    usable: Literal["", "yes", "no"] = ""
    since: Annotated[str, AfterValidator(_date)] = ""
    until: Annotated[str, AfterValidator(_date)] = ""

    @classmethod
    def from_params(cls, params: Mapping[str, object]) -> "Filter":
        return validated(cls, {name: str(params.get(name) or "") for name in NAMES})

    def params(self) -> dict[str, str]:
        return {name: value for name in NAMES if (value := getattr(self, name))}

    def __bool__(self) -> bool:
        return bool(self.params())

    def days(self) -> range:
        """From `since` to `until`, both included, as days since 1970."""
        return range(_day(self.since or "1970-01-01"), _day(self.until or "9999-12-31") + 1)


NAMES = tuple(Filter.model_fields)
FACETS = ("model", "finish_reason", "key_kind", "finding", "stored_by", "usable")


def facet_values(facets: Facets) -> dict[str, list[str]]:
    """What a group of entries counts toward, in each facet."""
    return {
        "model": [facets.model or NONE],
        "finish_reason": [facets.finish_reason or NONE],
        "key_kind": ["legacy" if facets.legacy else "current"],
        "finding": facets.findings.split() or [NONE],
        "stored_by": [facets.stored_by or NONE],
        "usable": ["yes" if facets.usable else "no"],
    }
