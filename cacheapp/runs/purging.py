"""Takes what a purge deletes out of the commands that runs have recorded, since an argument may be a prompt."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from cacheapp.core import conversation
from cacheapp.core.reply import Entry, reply_as_text
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import PURGED, RunHeader
from cacheapp.stores import tombstones
from cacheapp.stores.medium import Medium

_SHORTEST = 6


def blank_commands(medium: Medium, is_searched_for: Callable[[str], bool], entries: Iterable[Entry]) -> list[str]:
    """Blank each argument that the purge searched for, that a purged entry repeats, or that holds one's text.

    Returns their tombstones, which keep them out of the commands of later runs.
    """
    log = FileRunLog(medium)
    headers = log.stored_headers()
    words = {word for header in headers for word in _words(header)}
    found = set(filter(is_searched_for, words))
    values = {word: _plain(word.partition("=")[2] if word.startswith("-") else word) for word in words - found}
    values = {word: value for word, value in values.items() if len(value) >= _SHORTEST}
    for entry in entries if values else ():
        parts = (part.text for turn in conversation.read(entry.question()) for part in turn.parts)
        texts = [text for text in map(_plain, [reply_as_text(entry), *parts]) if len(text) >= _SHORTEST]
        found.update(word for word, value in values.items() if any(value in text or text in value for text in texts))

    def blanked(given: Iterable[str]) -> list[str]:
        return [PURGED if word in found else word for word in given]

    for header in (each for each in headers if not found.isdisjoint(_words(each))):
        within = {field: blanked(patterns) for field, patterns in header.flags.mask_in.items()}
        flags = replace(header.flags, mask=blanked(header.flags.mask), mask_in=within)
        log.save_header(replace(header, command=[*header.command[:1], *blanked(header.command[1:])], flags=flags))
    # A single word that a prompt happened to have, such as a script's name, is not barred for good.
    return [tombstones.line_for_argument(word) for word in found if " " in word or is_searched_for(word)]


def _words(header: RunHeader) -> list[str]:
    return [*header.command[1:], *header.flags.mask, *(word for each in header.flags.mask_in.values() for word in each)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
