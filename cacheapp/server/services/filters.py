"""Which entries are meant: a search and facets, as they appear in a URL."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import date

from cacheapp.core.errors import BadInput
from cacheapp.server.services.index.rows import Facets
from cacheapp.server.services.index.terms import MAX_QUERY

NONE = "(none)"
"""The value of a facet for entries that have none, since an empty parameter means no filter."""

_EPOCH = date(1970, 1, 1)


@dataclass(frozen=True, slots=True)
class Filter:
    q: str = ""
    model: str = ""
    finish_reason: str = ""
    key_kind: str = ""
    finding: str = ""
    stored_by: str = ""
    usable: str = ""
    since: str = ""
    until: str = ""

    @classmethod
    def from_params(cls, params: Mapping[str, object]) -> "Filter":
        given = {name: str(params.get(name) or "") for name in NAMES}
        chosen = cls(**given | {"q": given["q"].replace("\0", " ").strip()})
        if len(chosen.q) > MAX_QUERY:
            raise BadInput(f"The search is longer than the limit of {MAX_QUERY} characters.")
        if chosen.key_kind not in ("", "current", "legacy"):
            raise BadInput(f"`key_kind` must be current or legacy, not {chosen.key_kind!r:.40}.")
        if chosen.usable not in ("", "yes", "no"):
            raise BadInput(f"`usable` must be yes or no, not {chosen.usable!r:.40}.")
        chosen.days()
        return chosen

    def params(self) -> dict[str, str]:
        return {name: value for name in NAMES if (value := getattr(self, name))}

    def __bool__(self) -> bool:
        return bool(self.params())

    def days(self) -> range:
        """From `since` to `until`, both included, as days since 1970."""
        return range(_day(self.since or "1970-01-01"), _day(self.until or "9999-12-31") + 1)


NAMES = tuple(field.name for field in fields(Filter))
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


def _day(text: str) -> int:
    try:
        return (date.fromisoformat(text) - _EPOCH).days
    except ValueError:
        raise BadInput(f"{text!r:.40} is not a date such as 2026-01-31.") from None
