"""The container of promptfoo: one JSON file with a list of pairs, each a key and its record."""

import os
import re
import stat
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_ARCHIVE_FILES, MAX_BYTES, MAX_JSON_DEPTH, MIB
from cacheapp.formats import interface
from cacheapp.formats.interface import Container, EntryBytes, EntryRef, MovableEntry, Moved, Problem
from cacheapp.system import files, writing

_MAX_FILE = 512 * MIB
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_OPENING = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*("lastExpire"\s*:|"cache"\s*:\s*\[)').match
_TOKEN = re.compile(_STRING + rb"|[\[\]{},]", re.DOTALL)
_PAIR_KEY = re.compile(rb'\s*\[\s*"(?:keyv:fetch:v\d+:(?=[0-9a-f]{64}"))?((?:[^"\\]++|\\.)*+)"', re.DOTALL).match
_OPENS_THE_LIST = re.compile(rb'"cache"\s*:\s*\[\Z').search
_EMPTY = b'{"cache":[],"lastExpire":0}'
_QUOTE, _COMMA = ord('"'), ord(",")


def is_pairs_file(path: str) -> bool:
    return bool(_OPENING(files.head(path, 200)))


class Pairs(Container):
    """Finds where each pair lies without parsing the file, so that one can be read, or be bad, by itself."""

    def __init__(self, path: str) -> None:
        self.problems: dict[str, Problem] = {}
        self.unfinished = False
        self._path, self._name = path, os.path.basename(path)

    def change_stamp(self) -> int:
        return files.stamp_of(self._path) or 0

    def slots(self) -> Iterator[EntryRef]:
        spans: list[tuple[int, int]] = []
        try:
            data = files.read(self._path, _MAX_FILE) or b""
            self.unfinished = not _find_pairs(data, spans)
        except Unusable as error:
            self.problems[self._name] = error.code, str(error)
            return
        if self.unfinished:
            self.problems[self._name] = "unreadable", "The file ends early: it is being written, or was cut off."
        # Of two pairs with one key, promptfoo uses the last.
        for start, end in reversed(spans):
            if pair := data[start:end].strip():
                yield EntryRef(_key(pair), _stamp(start, data[start:end]), f"{start}-{end}")

    def load(self, slot: EntryRef) -> EntryBytes | None:
        start, end = _span(slot)
        stored = EntryBytes("promptfoo", slot.key, self._name, slot.stamp, end - start, None, place=slot.place)
        if stored.size > MAX_BYTES:
            return stored._replace(problem=("too-large", f"It is larger than {BYTES_LIMIT}."))
        with suppress(FileNotFoundError, Unusable), files.opened(self._path) as file:
            file.seek(start)
            data = file.read(stored.size)
            # promptfoo rewrites the file in place, so other bytes may be there by now.
            return stored._replace(data=data) if _stamp(start, data) == slot.stamp else None
        return None

    def files(self) -> list[str]:
        return [self._name]

    def close(self) -> None:
        """Nothing is held open."""


class PairEditor:
    """promptfoo takes no lock. The file is replaced in one step, and only if it is as it was read."""

    # Every pair after a removed one has a new place.
    at_once = 2 * MAX_ARCHIVE_FILES
    caveat = "A promptfoo that is running now writes its own copy of the cache back, removed entries included."

    def part(self, slot: MovableEntry) -> str:
        return ""

    def move(self, source: str, target: str | None, slots: Sequence[MovableEntry], *, into_trash: bool) -> Moved:
        old, moved, added = _Contents(source), Moved([], []), list[bytes]()
        new = _Contents(target, old if into_trash else None) if target else None
        there = new.by_key() if new else {}
        for group in interface.by_request(slots):
            spans = sorted((_span(slot), slot.stamp) for slot in group)
            if any(_stamp(start, old.data[start:end]) != stamp for (start, end), stamp in spans):
                continue
            pairs = [old.data[start:end] for (start, end), _ in spans]
            if (held := there.get(_key(pairs[0].strip()))) is None:
                added += pairs
            elif held != [pair.strip() for pair in pairs]:
                moved.in_the_way.extend(group)
                continue
            moved.done.extend(group)
        if new and added:
            new.rewrite(added=added)
        if moved.done:
            old.rewrite(dropped=set(map(_span, moved.done)))
        return moved

    def recover(self, root: str) -> None:
        """Delete the copies that a killed rewrite left."""
        folder, name = os.path.split(root)
        for child in files.children(folder):
            if re.fullmatch(rf"{re.escape(name)}\.tmp-\d+-[0-9a-f]{{9,}}", child.name) and child.is_file():
                writing.when_not_in_use(os.unlink, child.path)

    def scrub(self, root: str) -> list[str]:
        return []


class _Contents:
    """A whole file, to be written again with other pairs and every other byte as it is."""

    def __init__(self, path: str, like: "_Contents | None" = None) -> None:
        """With `like`, a missing file reads as an empty cache, and is made with the permissions of that one."""
        self._path, found = path, files.read_with_status(path, _MAX_FILE)
        self._stamp = found and files.stamp(found[1])
        self._spans: list[tuple[int, int]] = []
        self.data: bytes
        self._status: os.stat_result
        if found:
            self.data, self._status = found
        elif like:
            self.data, self._status = _EMPTY, like._status
        if not ((found or like) and _find_pairs(self.data, self._spans)):
            raise Unusable(f"{path} is missing or ends early. If promptfoo is writing it, try again.")

    def by_key(self) -> dict[str, list[bytes]]:
        pairs: dict[str, list[bytes]] = {}
        for start, end in self._spans:
            pairs.setdefault(_key(pair := self.data[start:end].strip()), []).append(pair)
        return pairs

    def rewrite(self, *, added: Sequence[bytes] = (), dropped: Collection[tuple[int, int]] = ()) -> None:
        lists: list[list[tuple[int, int]]] = []
        for span in self._spans:
            if not lists or lists[-1][-1][1] + 1 != span[0]:
                lists.append([])
            lists[-1].append(span)
        pieces, position = [], 0
        for spans in lists:
            before = self.data[position : spans[0][0]]
            pairs = [self.data[start:end] for start, end in spans if (start, end) not in dropped]
            if _OPENS_THE_LIST(before[-200:]):
                pairs, added = [*pairs, *added], ()
            pieces += [before, b",".join(pair for pair in pairs if pair.strip())]
            position = spans[-1][1]
        if added:
            raise Unusable(f"{self._path} has no list of entries to add to.")
        self._replace([*pieces, self.data[position:]])

    def _replace(self, pieces: list[bytes]) -> None:
        mode = stat.S_IMODE(self._status.st_mode)
        if self._stamp is not None and not os.access(self._path, os.W_OK):
            raise Unusable(f"There is no permission to change {self._path}.")
        with writing.staged(self._path, pieces, mode=mode) as staged:
            # promptfoo writes in place, so whoever could write the old file must be able to write this one.
            with suppress(OSError):
                os.chmod(staged, mode)
            for owner in ((-1, self._status.st_gid), (self._status.st_uid, -1)) if hasattr(os, "chown") else ():
                with suppress(OSError):
                    os.chown(staged, *owner)
            if files.stamp_of(self._path) != self._stamp:
                raise Unusable(f"promptfoo wrote to {self._path} meanwhile. Try again when it has ended.")
            writing.when_not_in_use(os.replace, staged, self._path)
        writing.sync_folder(os.path.dirname(self._path))


def _key(pair: bytes) -> str:
    return interface.short_key(match[1] if (match := _PAIR_KEY(pair)) else pair)


def _span(slot: EntryRef | MovableEntry) -> tuple[int, int]:
    start, _, end = slot.place.partition("-")
    return int(start), int(end)


def _stamp(start: int, pair: bytes) -> int:
    return interface.stamp(start, len(pair), zlib.crc32(pair))


def _find_pairs(data: bytes, spans: list[tuple[int, int]]) -> bool:
    """Adds where each item of the top object's lists lies, and says whether that object was closed."""
    depth = start = 0
    for count, token in enumerate(_TOKEN.finditer(data)):
        mark = data[token.start()]
        if mark in b"[{":
            depth += 1
            if depth == 2:
                start = token.end() if mark == ord("[") else 0
        elif mark != _QUOTE:
            if depth == 2 and start:
                spans.append((start, token.start()))
                start = token.end()
            depth -= mark != _COMMA
            if depth <= 0:
                return True
        if depth > MAX_JSON_DEPTH or len(spans) > MAX_ARCHIVE_FILES or count > 16 * MAX_ARCHIVE_FILES:
            limits = f"{MAX_JSON_DEPTH} levels or {MAX_ARCHIVE_FILES:,} entries"
            raise Unusable(f"The file is past the limit of {limits}.", "too-large")
    return False
