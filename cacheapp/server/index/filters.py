"""Which entries are meant: a search and facets, as they appear in a URL."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from cacheapp.core import secrets
from cacheapp.core.errors import BadInput
from cacheapp.server.index import terms
from cacheapp.server.index.rows import Facets
from cacheapp.server.index.terms import MAX_QUERY
from cacheapp.server.problems import validated

NONE = "(none)"
"""The value of a facet for entries that have none, since an empty parameter means no filter."""

_KEY_PREFIX = re.compile(r"(?:[0-9a-f]{2}/)?([0-9a-f]{4,64})(?:\.rds)?").fullmatch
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


class Filter(BaseModel, frozen=True, populate_by_name=True):
    q: Annotated[str, AfterValidator(_search)] = ""
    model: str = Field("", description="The name that was asked for, or the model that answered.")
    served_model: str = ""
    finish_reason: str = ""
    key_kind: Literal["", "current", "legacy"] = ""
    finding: str = ""
    stored_by: str = ""
    usable: Literal["", "yes", "no"] = ""
    since: Annotated[str, AfterValidator(_date)] = ""
    until: Annotated[str, AfterValidator(_date)] = ""
    run: str = Field("", description="The entries that the run with this id or name used.")
    scope: Literal["", "reply", "prompt", "all"] = Field(
        "", alias="in", description="Where `q` looks. By default, reply."
    )

    @classmethod
    def from_params(cls, params: Mapping[str, object]) -> "Filter":
        return validated(cls, {name: str(params.get(name) or "") for name in NAMES})

    @classmethod
    def from_given(cls, params: Mapping[str, Any]) -> "Filter":
        """For a command or REST, where a blank value is an unset variable. Dropping it would choose more entries."""
        if blank := next((name for name in NAMES if params.get(name) is not None and not params[name].strip()), None):
            raise BadInput(
                f"The filter `{'search' if blank == 'q' else blank}` is blank. Give it a value, or leave it out."
            )
        return cls.from_params(params)

    def params(self) -> dict[str, str]:
        return {name: value for name, value in self.model_dump(by_alias=True).items() if value}

    def __bool__(self) -> bool:
        return bool(self.params().keys() - {"in"})

    def describe(self, *, purge: bool) -> str:
        """The filter, for the log. What a purge searched for is the very text that must not stay."""
        shown = {name: secrets.mask(value) for name, value in self.params().items() if name != "in" or self.q}
        shown |= {"q": "not logged"} if purge and self.q else {}
        return ", ".join(f"{'search' if name == 'q' else name}: {value}" for name, value in shown.items())

    def admits(self, facets: Facets) -> bool:
        """Whether entries with these facets satisfy the chosen ones and the dates."""
        return facets.day in self.days() and not self.failed_facets(facets)

    def failed_facets(self, facets: Facets) -> list[str]:
        chosen = [(name, value) for name in FACETS if (value := getattr(self, name))]
        values = facet_values(facets)
        values["model"].append(facets.served_model)
        return [name for name, value in chosen if value not in values[name]]

    def query(self, entries: int) -> terms.Query | None:
        """The parsed search. In a large cache, a prefix of one or two letters would gather most of the index."""
        shortest = 1 if entries <= 20_000 else 3
        return terms.parse(self.q, shortest_prefix=shortest, scope=self.scope or "reply") if self.q else None

    def key_prefix(self, *, text_matches: bool) -> str | None:
        """The start of a key that the search spells. A short one may be a year or a word, and gives way to those."""
        match = _KEY_PREFIX(self.q.lower())
        return match[1] if match and (len(match[1]) >= 8 or not text_matches) else None

    def days(self) -> range:
        """From `since` to `until`, both included, as days since 1970. Day 0 holds the entries with no date."""
        return range(
            _day(self.since or ("1970-01-02" if self.until else "1970-01-01")), _day(self.until or "9999-12-31") + 1
        )


NAMES = tuple(field.alias or name for name, field in Filter.model_fields.items())
FACETS = ("model", "served_model", "finish_reason", "key_kind", "finding", "stored_by", "usable")


def facet_values(facets: Facets) -> dict[str, list[str]]:
    """What a group of entries counts toward, in each facet."""
    return {
        "model": [facets.model or NONE],
        "served_model": [facets.served_model or NONE],
        "finish_reason": [facets.finish_reason or NONE],
        "key_kind": ["legacy" if facets.legacy else "current"],
        "finding": facets.findings.split() or [NONE],
        "stored_by": [facets.stored_by or NONE],
        "usable": ["yes" if facets.usable else "no"],
    }
