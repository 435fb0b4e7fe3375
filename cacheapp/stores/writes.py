"""What every store checks of an entry before it writes it, and what it says of the write."""

import time
from dataclasses import dataclass, field, replace

from cacheapp import providers
from cacheapp.core import storing
from cacheapp.core.errors import NotStorable
from cacheapp.core.reply import Entry
from cacheapp.formats.interface import Problem

CONFLICT = "conflict", "The cache has a different reply under this key, and keeps it."
WAS_REMOVED = "removed", "Someone removed this reply from the cache. To allow it again, restore its batch there."


@dataclass(frozen=True, slots=True)
class Written:
    """`entry` is what the store now holds. `stored` is false if an earlier writer won."""

    entry: Entry
    stored: bool
    replaced: bool = False


EntryCopy = tuple[Entry, bytes]
"""An entry from another cache, and its file."""


@dataclass(slots=True)
class Receipt:
    """What became of a batch of copies. Those whose key is neither stored nor refused were there already."""

    stored: set[str] = field(default_factory=set)
    refused: dict[str, Problem] = field(default_factory=dict)
    prompted: set[str] = field(default_factory=set)
    """Of those that were there already, the ones that have now gained their prompts."""


def storable(entry: Entry, *, expect_json: bool = False) -> Entry:
    """The entry as it will be stored. Raises `NotStorable`."""
    reply = providers.with_raw(entry.reply)
    if not entry.as_seen:
        storing.check_storable(reply, expect_json=expect_json)
    elif not providers.may_keep_as_seen(reply):
        raise NotStorable("The provider did not finish the reply, so not even a run keeps it.", "failed")
    created = round(time.time(), 6) if entry.created is None else entry.created
    return replace(entry, reply=reply, created=created)


def refuse_secret(entry: Entry) -> None:
    """For an entry on its way to a cache that others read."""
    if secret := providers.secret_in(entry):
        raise NotStorable(f"The reply holds {secret}, so it is not shared.", "secret")
