"""Decodes an entry of any format, and applies the rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cacheapp.audit import rules
from cacheapp.core import secrets
from cacheapp.core.errors import Unusable
from cacheapp.core.reply import Entry
from cacheapp.core.wording import printable
from cacheapp.formats.interface import DecodedEntry, EntryBytes, Problem
from cacheapp.formats.registry import FORMATS
from cacheapp.stores.reader import Pending, Reader

_LENGTH = re.compile(r"[\x00-\x1f\x8c][0-9A-Za-z_-]")


@dataclass(frozen=True, slots=True)
class Inspection:
    """`entry` is None if the record is unusable. `classes` is None unless it was pickled."""

    stored: EntryBytes
    entry: Entry | None
    problems: list[Problem]
    classes: frozenset[str] | None = None

    @property
    def key(self) -> str:
        return self.stored.key

    @property
    def usable(self) -> bool:
        """Whether the cache's own tool would serve it. Other tools replay whatever they can load."""
        return self.entry is not None and (
            self.entry.reply.ok or self.entry.as_seen or not FORMATS[self.stored.format].is_native
        )


def read(stored: EntryBytes) -> DecodedEntry:
    """Decode a record. Raises `Unusable`."""
    if stored.problem:
        raise Unusable(stored.problem[1], stored.problem[0])
    return FORMATS[stored.format].decode(stored)


def decode(stored: EntryBytes) -> Entry:
    return read(stored).entry


def inspect(stored: EntryBytes) -> Inspection:
    if stored.problem:
        return Inspection(stored, None, [stored.problem])
    try:
        reading = FORMATS[stored.format].decode(stored)
    except Unusable as error:
        return Inspection(stored, None, [(error.code, str(error)), *_secrets_in(stored)])
    return Inspection(stored, reading.entry, rules.check_reading(reading), reading.classes)


def inspect_all(entries: Iterable[Pending]) -> Iterator[Inspection]:
    """Load and inspect each entry, passing over those that have gone."""
    return (inspect(stored) for each in entries if (stored := each.load()))


def _secrets_in(stored: EntryBytes) -> list[Problem]:
    """Find credentials in a file that holds no entry, since it still travels with the cache."""
    try:
        data = FORMATS[stored.format].unpack(stored.data or b"")
    except Unusable:
        return []
    text = b"\n".join([data, *(column for column in stored.columns if isinstance(column, bytes))]).decode("latin-1")
    # In a binary file, the last byte of a string's length can be a letter, and would hide the word that follows it.
    return rules.check_secrets(text) or rules.check_secrets(_LENGTH.sub("  ", text))


def gaps(reader: Reader) -> list[str]:
    """Describe the files that a reader could not list to their end."""
    named = (f"{path} cannot be read in full. {message}" for path, (_, message) in reader.problems.items())
    return [printable(secrets.mask(each)) for each in named]
