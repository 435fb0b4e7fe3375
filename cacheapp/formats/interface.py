"""What the formats share: an entry as it is stored, what it reads as, and what a format must supply."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from cacheapp import providers
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import LAST_MOMENT
from cacheapp.core.reply import Entry, Reply
from cacheapp.providers import scoring
from cacheapp.providers.base import ERROR, FILTERED

Problem = tuple[str, str]
"""A finding's code and its message."""

_SHORT_KEY = re.compile(rb"[0-9a-f]{64}|[0-9a-f]{32}").fullmatch


class EntryRef(NamedTuple):
    """An entry in a listing. `stamp` changes when it does, and `place` tells its container where it is."""

    key: str
    stamp: int
    place: str


class MovableEntry(NamedTuple):
    """A slot, and its request. That is the same for all the entries that a tool would answer one call with."""

    key: str
    stamp: int
    place: str
    request: str


class EntryBytes(NamedTuple):
    """An entry's bytes, not yet decoded. If they cannot be had, `data` is None and `problem` says why."""

    format: str
    key: str
    path: str
    stamp: int
    size: int
    data: bytes | None
    problem: Problem | None = None
    place: str = ""
    time: float | None = None
    """When the container says that it was stored."""
    expires: float | None = None
    columns: tuple[Any, ...] = ()
    """Whatever else the container keeps with it, for the format's `decode`."""

    def load(self) -> "EntryBytes":
        return self

    @property
    def sha256(self) -> str | None:
        return None if self.data is None else hashlib.sha256(self.data).hexdigest()


class Claims(NamedTuple):
    """What a harnessr file says of itself. R believes `text`, and we read `raw`."""

    key: str | None
    text: str
    raw_error: str | None


@dataclass(frozen=True, slots=True)
class DecodedEntry:
    """An entry, with all that travels with it. The audit reads every string in `contents`.

    `settings` are stored headers and model options, where a field's name can mark it as a credential.
    `classes` is None if nothing was pickled, and otherwise names the expected classes that were met.
    """

    entry: Entry
    contents: Iterable[Any] = ()
    settings: Sequence[Any] = ()
    classes: frozenset[str] | None = None
    problems: Sequence[Problem] = ()
    claims: Claims | None = None


class Container(Protocol):
    """The files of one cache. It changes none of them, and follows no link."""

    problems: dict[str, Problem]
    """By path, the files that `slots` could not read to their end."""
    unfinished: bool
    """Whether `slots` met a file that its tool seems to be writing, so that entries may be missing."""

    def change_stamp(self) -> int:
        """Cheap to take, and changes when the tool writes."""

    def slots(self) -> Iterator[EntryRef]: ...

    def movables(self) -> Iterator[MovableEntry]:
        """As `slots`. In most formats a key stands for a request."""
        return (MovableEntry(*slot, slot.key) for slot in self.slots())

    def load(self, slot: EntryRef) -> EntryBytes | None: ...

    def files(self) -> Iterable[str]:
        """The paths that the cache's digest covers."""

    def close(self) -> None: ...


class Moved(NamedTuple):
    done: list[MovableEntry]
    in_the_way: list[MovableEntry]
    """Left because the target holds another entry for the same request."""


class Editor(Protocol):
    """Moves entries, undecoded, between caches of one format. A batch in the trash is such a cache."""

    at_once: int
    """The most entries to move in one call."""
    caveat: str
    """What to tell whoever has removed an entry."""

    def part(self, slot: MovableEntry) -> str:
        """One call moves entries of one part, such as a database."""

    def move(self, source: str, target: str | None, slots: Sequence[MovableEntry], *, into_trash: bool) -> Moved:
        """Move entries, or delete them if there is no target. Raises `Unusable` if the part cannot be changed.

        An entry is safely in the target before it leaves the source. Nothing is overwritten, and an entry that
        has changed since it was listed stays. Only with `into_trash` are the target's missing files made.
        """

    def recover(self, root: str) -> None:
        """Undo what a killed writer left half done, where that stops a listing."""

    def scrub(self, root: str) -> list[str]:
        """Leave no text of deleted entries in the cache's files. Returns a message for each file where that failed."""


@dataclass(frozen=True, slots=True)
class Format:
    """One tool's way of storing a cache. `recognise` and `open` take the path of a folder or of a file."""

    name: str
    title: str
    recognise: Callable[[str], bool]
    open: Callable[[str], Container] | None
    """None for harnessr's, which has a file for each entry and no container."""
    decode: Callable[[EntryBytes], DecodedEntry]
    usual_places: Callable[[], Iterable[str]]
    owns: Callable[[str, str], object] = lambda root, name: False
    """Whether what has this name in a cache's folder is part of the cache, and so not a cache of its own."""
    parts_look_like: tuple[str, ...] = ()
    """The formats that such a part would be taken for by itself."""
    unpack: Callable[[bytes], bytes] = bytes
    """An entry's bytes without their compression."""
    editor: Editor | None = None
    is_one_file: bool = False

    @property
    def is_native(self) -> bool:
        return self.open is None

    def entry_or_none(self, stored: EntryBytes | None) -> Entry | None:
        """None for what holds no entry that can be read."""
        with suppress(Unusable):
            if stored and not stored.problem:
                return self.decode(stored).entry
        return None


def by_request(slots: Iterable[MovableEntry]) -> Iterable[list[MovableEntry]]:
    groups: dict[str, list[MovableEntry]] = {}
    for slot in slots:
        groups.setdefault(slot.request, []).append(slot)
    return groups.values()


def short_key(key: bytes) -> str:
    """A tool's key if it is a hash already, or else a stable hash of it."""
    return key.decode() if _SHORT_KEY(key) else hashlib.sha256(key).hexdigest()


def stamp(*facts: object) -> int:
    """The same in every process, which `hash` of a string is not."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())


def moment(seconds: object) -> float | None:
    if isinstance(seconds, int | float) and seconds >= 0:
        return float(min(seconds, LAST_MOMENT))
    return None


def entry_of(
    stored: EntryBytes, reply: Reply, *, created: object = None, expires: object = None, prompt: Any = None
) -> Entry:
    """These tools replay whatever they stored, so only a refusal or an error makes a reply a failed one."""
    reason = providers.finish_reason(Node(reply.finish_reason))
    ok = reason not in (ERROR, FILTERED) and (reply.status or 0) < 400
    return Entry(
        stored.key,
        replace(reply, finish_reason=reason, ok=ok, cached=True),
        created=moment(created) or stored.time,
        prompt=prompt,
        expires=moment(expires) or stored.expires,
    )


def provider_reply(body: Node) -> Reply:
    if body["output"]["message"] and body["stopReason"]:
        return providers.APIS["bedrock"].read(body)
    reply = providers.read_unlabelled(body)
    if reply is None and isinstance(body["results"].value, list) and (ranking := scoring.read_ranking(body)).ok:
        return ranking
    if reply is None:
        raise Unusable("It is plain data, but not a reply of a model API that cacheapp knows.", "wrong-shape")
    return reply


def parsed(text: object, on_object: Callable[[dict[str, Any]], Any] | None = None) -> Node:
    if not isinstance(text, str | bytes):
        raise Unusable("It is plain data, but has no JSON text where an entry does.", "wrong-shape")
    try:
        return Node(jsontext.parse_loosely(text, on_object))
    except BadInput as error:
        raise Unusable(f"It is {error}.", "too-large" if error.code == "too-large" else "unreadable") from None
