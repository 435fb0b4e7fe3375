"""The order in which a look-up tries keys and places, and the event that a look-up or a write ends in."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from cacheapp.core import keys, storing
from cacheapp.core.errors import CacheappError, NotStorable, Unusable
from cacheapp.core.limits import BYTES_LIMIT, JSON_LIMIT
from cacheapp.core.reply import Entry, KeptRequest

DAMAGED = "The entry under this key is damaged."


class Outcome(StrEnum):
    HIT = "hit"
    MISS = "miss"
    STORED = "stored"
    REPLACED = "replaced"
    ALREADY_STORED = "already stored"
    NOT_STORED = "not stored"
    PAID = "paid"
    """A model gave the event's entry. It comes beside the event that says whether that was stored."""


_REASONS = {
    "error-status": "the status was not 200",
    "failed": "the reply reports an error",
    "refused": "the model or a filter refused",
    "truncated": "it was cut off at the token cap",
    "unfinished": "it has no proper end, or an unknown finish value",
    "empty": "it is blank",
    "broken-json": "JSON was asked for, and it does not parse",
    "unreadable": "the body is not the API's JSON",
    "credential": "it repeats the request's credential",
    "secret": "it holds a secret, and others read this cache",
    "removed": "someone removed this very reply from the team's cache",
    "too-large": f"it is past {BYTES_LIMIT}, {JSON_LIMIT}, or that of half a million events and parts",
    "left-early": "the caller left before the end",
    "upstream-failed": "the connection to the upstream failed",
    "invalid": "it holds text that R could not read, such as a NUL",
    "no-store": "the caller asked for that",
    "frozen": "the cache is frozen",
    "missing": "the cache's folder is not there",
    "damaged": "the entry's file cannot be used",
    "no-body": "the entry has no HTTP body to replay",
    "stateful": "the request uses state at the provider",
    "unknown-route": "it is not a model call",
    "not-json": "the request is not a JSON object",
    "background": "it starts a background job",
    "redirect": "the entry is a redirect to another host",
    "as-seen": "a run kept another reply as seen, which only a refresh replaces",
    "budget": "a budget refused the call",
    "offline": "no model is called offline",
    "request-too-large": "the reply was stored, but its request was too large to keep",
}


class CacheEvent(NamedTuple):
    """What became of one look-up or write. Counters, activity and warnings all come from these."""

    key: str
    outcome: Outcome
    reason: str | None
    """Why a reply was not stored, or why the cache could not be read."""
    time: float
    entry: Entry | None = None
    """What the cache holds: the hit, the new entry, or the earlier one that won."""
    error: CacheappError | None = None
    request: Callable[[], KeptRequest] | None = None
    """Gives the request that missed, in a cache that keeps prompts."""
    host: str | None = None
    """Whom a hit spared a call, or who was paid, where the caller knows."""

    @property
    def wrote(self) -> bool:
        return self.outcome in (Outcome.STORED, Outcome.REPLACED)


Read = Callable[[str], Entry | None]
"""Gives the entry under a key, None if nothing is there, or raises `Unusable`."""

OnDamage = Callable[[str], object]
"""Told why the file under a key, which therefore misses, cannot be used."""


def look_up(
    places: Sequence[Read],
    key: str,
    legacy_key: str | None,
    *,
    expect_json: bool,
    as_seen: bool = False,
    on_damage: OnDamage | None = None,
) -> Entry | None:
    """Try the key in each place and then the legacy key, as harnessr does. The first file that exists decides.

    With `as_seen`, the caller is a run, and also takes the entries that runs kept as seen.
    """
    names = (keys.any_key(key),) if legacy_key is None else (keys.any_key(key), keys.legacy_key(legacy_key))
    for name in names:
        for read in places:
            try:
                entry = read(name)
            except Unusable as error:
                if on_damage:
                    on_damage(str(error))
                return None
            if entry is not None:
                answers = as_seen if entry.as_seen else storing.may_answer(entry.reply, expect_json=expect_json)
                return entry if answers else None
    return None


def refuse_to_replace_as_seen(read: Read, key: str) -> None:
    """Raise `NotStorable` if a run kept the entry under this key as seen."""
    if (entry := look_up([read], key, None, expect_json=False, as_seen=True)) and entry.as_seen:
        raise NotStorable(
            "A run kept a reply under this key as it saw it, and only a refresh replaces that.", "as-seen"
        )


def describe(reason: str) -> str:
    """A reason's code, and its meaning where that is known."""
    return f"{reason}: {_REASONS[reason]}" if reason in _REASONS else reason
