"""Decodes an entry of any format, and applies the rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cacheapp.audit import rules
from cacheapp.audit.hidden import printable
from cacheapp.core import secrets
from cacheapp.core.errors import Unusable
from cacheapp.core.reply import Entry
from cacheapp.formats.records import Problem, Reading, Record
from cacheapp.formats.registry import FORMATS
from cacheapp.stores.reader import Pending, Reader

_LENGTH = re.compile(r"[\x00-\x1f\x8c][0-9A-Za-z_-]")


@dataclass(frozen=True, slots=True)
class Inspection:
    """`entry` is None if the record is unusable. `classes` is None unless it was pickled."""

    record: Record
    entry: Entry | None
    problems: list[Problem]
    classes: frozenset[str] | None = None

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def usable(self) -> bool:
        """Whether the cache's own tool would serve it. Other tools replay whatever they can load."""
        return self.entry is not None and (
            self.entry.reply.ok or self.entry.as_seen or not FORMATS[self.record.format].is_native
        )


def read(record: Record) -> Reading:
    """Decode a record. Raises `Unusable`."""
    if record.problem:
        raise Unusable(record.problem[1], record.problem[0])
    return FORMATS[record.format].decode(record)


def decode(record: Record) -> Entry:
    return read(record).entry


def inspect(record: Record) -> Inspection:
    if record.problem:
        return Inspection(record, None, [record.problem])
    try:
        reading = FORMATS[record.format].decode(record)
    except Unusable as error:
        return Inspection(record, None, [(error.code, str(error)), *_secrets_in(record)])
    return Inspection(record, reading.entry, rules.check_reading(reading), reading.classes)


def inspect_all(entries: Iterable[Pending]) -> Iterator[Inspection]:
    """Load and inspect each entry, passing over those that have gone."""
    return (inspect(record) for each in entries if (record := each.load()))


def _secrets_in(record: Record) -> list[Problem]:
    """Find credentials in a file that holds no entry, since it still travels with the cache."""
    try:
        data = FORMATS[record.format].unpack(record.data or b"")
    except Unusable:
        return []
    text = b"\n".join([data, *(column for column in record.columns if isinstance(column, bytes))]).decode("latin-1")
    # In a binary file, the last byte of a string's length can be a letter, and would hide the word that follows it.
    return rules.check_secrets(text) or rules.check_secrets(_LENGTH.sub("  ", text))


def gaps(reader: Reader) -> list[str]:
    """Describe the files that a reader could not list to their end."""
    named = (f"{path} cannot be read in full. {message}" for path, (_, message) in reader.problems.items())
    return [printable(secrets.mask(each)) for each in named]
