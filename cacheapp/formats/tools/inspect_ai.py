"""Inspect AI: a file for each entry under `generate/`. Newer releases write two JSON lines, older ones a pickle."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from cacheapp import providers
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import parse_time
from cacheapp.core.reply import Reply
from cacheapp.formats import interface, layout, pickles
from cacheapp.formats.interface import (
    Container,
    DecodedEntry,
    EntryBytes,
    EntryRef,
    Format,
    MovableEntry,
    Moved,
    Problem,
)
from cacheapp.formats.pickles import Expected
from cacheapp.providers import base
from cacheapp.providers.base import Choice
from cacheapp.system import files, writing

EXPECTED = Expected(
    packages=(
        "inspect_ai._util.citation",
        "inspect_ai._util.content",
        "inspect_ai.model._chat_message",
        "inspect_ai.model._model_output",
        "inspect_ai.tool._tool_call",
    )
)

_FOLDER = "generate"
_ENTRY_NAME = re.compile(r"([0-9a-f]{32})(\.jsonl)?").fullmatch
_MAX_LEVELS, _MOST_TRIED = 64, 1_000


def _recognise(path: str) -> bool:
    if layout.was_changed_as(path, "inspect"):
        return True
    if not files.is_folder(os.path.join(path, _FOLDER)) and os.path.basename(path) != _FOLDER:
        return any(map(_looks_like_entry, islice(files.children(path), _MOST_TRIED)))
    named = os.path.basename(path) == "inspect_ai"
    return named or any(_ENTRY_NAME(child.name) for _, child in _Files(path).walk())


def _looks_like_entry(child: os.DirEntry[str]) -> bool:
    """For one model's folder, sent by itself. Other programs name files by their MD5 too."""
    head = files.head(child.path, 1024) if _ENTRY_NAME(child.name) else b""
    return b"inspect_ai.model" in head or (b'"expiry"' in head and b'"key"' in head)


def _owns(root: str, name: str) -> bool:
    """A folder with loose entries owns only those: another cache may lie below it."""
    return _FOLDER in (name, os.path.basename(root)) or bool(
        _ENTRY_NAME(name) and not os.path.isdir(os.path.join(root, name))
    )


class _Files(Container):
    def __init__(self, root: str) -> None:
        self.problems: dict[str, Problem] = {}
        self.unfinished = False
        self._root = root
        self._top = _FOLDER if files.is_folder(os.path.join(root, _FOLDER)) else ""

    def walk(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Everything below the top, with its path. The audit reports links and closed folders by itself."""
        pending = [self._top]
        while pending:
            folder = pending.pop()
            with suppress(PermissionError):
                for child in sorted(files.children(os.path.join(self._root, folder)), key=lambda each: each.name):
                    path = posixpath.join(folder, child.name)
                    if child.is_dir(follow_symlinks=False) and path.count("/") < _MAX_LEVELS:
                        pending.append(path)
                    yield path, child

    def change_stamp(self) -> int:
        folders = (child.path for _, child in self.walk() if child.is_dir(follow_symlinks=False))
        return interface.stamp([files.stamp_of(path) for path in (os.path.join(self._root, self._top), *folders)])

    def slots(self) -> Iterator[EntryRef]:
        for path, child in self.walk():
            if not child.is_file(follow_symlinks=False):
                continue
            is_trashed = f"/{layout.TOOL_TRASH}/" in f"/{path}"
            if is_trashed or not path.isprintable() or not (match := _ENTRY_NAME(child.name)):
                self._check_other_file(path)
            elif stamp := files.stamp_of(child.path):
                yield EntryRef(match[1], stamp, path)

    def load(self, slot: EntryRef) -> EntryBytes | None:
        if not _is_reachable(self._root, slot.place.split("/")[:-1]):
            return None
        found = files.status(os.path.join(self._root, slot.place))
        if found is None:
            return None
        facts = ("inspect", slot.key, slot.place, files.stamp(found), found.st_size)
        stored = EntryBytes(*facts, None, place=slot.place, time=interface.moment(found.st_mtime))
        try:
            return stored._replace(data=files.read(os.path.join(self._root, slot.place)) or b"")
        except Unusable as error:
            return stored._replace(problem=(error.code, str(error)))

    def files(self) -> Iterator[str]:
        return (slot.place for slot in self.slots())

    def close(self) -> None:
        """Nothing is held open."""

    def _check_other_file(self, path: str) -> None:
        """Older releases unpickle every file here, whatever its name, when they list or prune the cache."""
        try:
            pickles.read(files.read(os.path.join(self._root, path)) or b"", EXPECTED)
        except Unusable as error:
            if error.code != "unreadable":
                self.problems[path] = error.code, str(error)


class _Editor:
    """Inspect AI takes no lock, so each file leaves by one rename, and comes back by a link that cannot overwrite."""

    at_once = 500
    caveat = ""

    def part(self, slot: MovableEntry) -> str:
        return ""

    def move(self, source: str, target: str | None, slots: Sequence[MovableEntry], *, into_trash: bool) -> Moved:
        moved, copied, touched = Moved([], []), list[str](), set[str]()
        for slot in slots:
            *folders, name = slot.place.split("/")
            old = os.path.join(source, *folders, name)
            if not _is_reachable(source, folders) or files.stamp_of(old) != slot.stamp:
                continue
            if target is None:
                copied.append(old)
            else:
                new = os.path.join(writing.make_folder(target, *folders), name)
                touched.add(os.path.dirname(new))
                if into_trash and not files.status(new):
                    writing.when_not_in_use(os.rename, old, new)
                elif writing.place(old, new) or files.sha256(old) == files.sha256(new):
                    copied.append(old)
                else:
                    moved.in_the_way.append(slot)
                    continue
            moved.done.append(slot)
        for folder in touched:
            writing.sync_folder(folder)
        for old in copied:
            with suppress(FileNotFoundError):
                writing.when_not_in_use(os.unlink, old)
        for folder in {posixpath.dirname(slot.place) for slot in moved.done}:
            writing.sync_folder(os.path.join(source, folder))
        return moved

    def recover(self, root: str) -> None:
        """No step can be left half done."""

    def scrub(self, root: str) -> list[str]:
        return []


def _is_reachable(root: str, folders: Sequence[str]) -> bool:
    """Whether the way leads through real folders, and no link."""
    return all(files.is_folder(os.path.join(root, *folders[: level + 1])) for level in range(len(folders)))


def _decode(stored: EntryBytes) -> DecodedEntry:
    data, problems = stored.data or b"", []
    if stored.path.endswith(".jsonl"):
        first, _, second = data.partition(b"\n")
        try:
            header, output = interface.parsed(first), interface.parsed(second)
        except Unusable:
            _refuse_code(data)
            raise
        if header["key"].text != posixpath.basename(stored.path).removesuffix(".jsonl"):
            problems.append(("key-mismatch", f"Inside, the entry has the key {header['key'].text!r:.80}."))
        expiry, contents, classes = header["expiry"], [header.value, output.value], None
    else:
        unpickled = pickles.read(data, EXPECTED)
        expiry, output, *_ = (*Node(unpickled.value), Node(None), Node(None))
        contents, classes = [unpickled.texts], unpickled.classes
    if not isinstance(output["choices"].value, list):
        raise Unusable("It is plain data, but not a model's output with `choices`.", "wrong-shape")
    entry = interface.entry_of(stored, _reply(output), expires=_seconds(expiry))
    return DecodedEntry(entry, contents, [output["metadata"].value], classes, problems)


def _refuse_code(data: bytes) -> None:
    """An older release would unpickle this file too."""
    try:
        pickles.read(data, EXPECTED)
    except Unusable as error:
        if error.code == "code":
            raise


def _seconds(expiry: Node) -> float | None:
    with suppress(BadInput):
        return parse_time(expiry.text)
    return None


def _reply(output: Node) -> Reply:
    usage = output["usage"]
    counts = base.reported(
        base.total(usage["input_tokens"], usage["input_tokens_cache_read"], usage["input_tokens_cache_write"]),
        usage["output_tokens"].count,
        usage["reasoning_tokens"].count,
        usage["input_tokens_cache_read"].count,
    )
    return base.reply(output, [_choice(choice) for choice in output["choices"]], counts, id="response_id")


def _choice(choice: Node) -> Choice:
    message, reason = choice["message"], choice["stop_reason"]
    content = message["content"]
    return Choice(
        text=content.text or "\n".join(block["text"].text for block in content if block["type"].text == "text"),
        finish=None if reason.text == "unknown" else providers.finish_reason(reason),
        tool_calls=[base.tool_call(call["function"], call["arguments"]) for call in message["tool_calls"]],
        reasoning="".join(block["reasoning"].text for block in content),
    )


def _usual_places() -> Iterator[str]:
    import platformdirs

    yield os.environ.get("INSPECT_CACHE_DIR") or platformdirs.user_cache_dir("inspect_ai")


FORMAT = Format(
    "inspect",
    "Inspect AI",
    _recognise,
    _Files,
    _decode,
    _usual_places,
    owns=_owns,
    parts_look_like=("inspect",),
    editor=_Editor(),
)
