"""Two caches side by side: what only one has, what agrees, and what differs."""

from dataclasses import dataclass, field

from cacheapp import providers
from cacheapp.audit.inspection import decode, gaps
from cacheapp.core import jsontext, secrets, textdiff, wire
from cacheapp.core.errors import Unusable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry, reply_as_text
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores.reader import Reader

Piece = tuple[str, bool]
"""A run of text, and whether the other side lacks it."""

_CONTEXT, _LONGEST_CHANGE, _MOST_PIECES, _PREVIEW = 160, 4000, 2000, 300


@dataclass(slots=True)
class Comparison:
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """A sentence for each file that could not be read to its end, and whose entries may be missing above."""

    @property
    def identical(self) -> bool:
        return not (self.only_a or self.only_b or self.different or self.unread)


def compare(a: Reader, b: Reader, progress: Progress = no_progress) -> Comparison:
    """Replies are compared, not files: the same reply stored on two days is the same."""
    result = Comparison()
    for done, shard in enumerate(layout.SHARDS, 1):
        in_a, in_b = set(a.keys(shard)), set(b.keys(shard))
        result.only_a += sorted(in_a - in_b)
        result.only_b += sorted(in_b - in_a)
        for key in sorted(in_a & in_b):
            first, second = next(a.read_all([key]), None), next(b.read_all([key]), None)
            (result.same if _agree(first, second) else result.different).append(key)
        progress(done, len(layout.SHARDS))
    result.unread = [
        f"In the {side} cache, {gap}" for side, each in (("first", a), ("second", b)) for gap in gaps(each)
    ]
    return result


def reply_text(reader: Reader, key: str) -> str:
    """An entry as text. An unusable one is its reason, in brackets."""
    return _as_text(_entry(reader, key))


def differing_texts(a: Reader, b: Reader, key: str) -> tuple[str, str]:
    """Two caches' different replies under a key, as texts that show the difference."""
    first, second = _entry(a, key), _entry(b, key)
    if isinstance(first, Entry) and isinstance(second, Entry):
        return telling_texts(first, second)
    return _as_text(first), _as_text(second)


def telling_texts(a: Entry, b: Entry) -> tuple[str, str]:
    """What two different replies say. Where that is the same, as much more as shows how they differ."""
    is_alike = (a.reply.model, a.reply.finish_reason) == (b.reply.model, b.reply.finish_reason)
    for as_text in (reply_as_text if is_alike else _labelled, _with_reasoning):
        if as_text(a) != as_text(b):
            return as_text(a), as_text(b)
    return _in_full(a), _in_full(b)


def _entry(reader: Reader, key: str) -> Entry | str:
    stored = reader.find(key)
    try:
        return "[gone]" if stored is None else decode(stored)
    except Unusable as error:
        return f"[{error.code}: {error}]"


def _as_text(found: Entry | str) -> str:
    return found if isinstance(found, str) else reply_as_text(found)


def _labelled(entry: Entry) -> str:
    model, finish = entry.reply.model or "unknown", entry.reply.finish_reason or "unknown"
    return f"{reply_as_text(entry)} [model {model}, finish {finish}]"


def _with_reasoning(entry: Entry) -> str:
    return f"[reasoning] {entry.reply.parts.reasoning}\n{reply_as_text(entry)}"


def _in_full(entry: Entry) -> str:
    if entry.reply.raw:
        return providers.body_text(entry.reply.raw)
    return jsontext.dump(wire.to_json(Entry(entry.key, entry.reply)))


def preview(text: str) -> str:
    """The start of a text on one line, with its secrets masked."""
    shown = " ".join(secrets.mask(jsontext.with_letters(text[: 10 * _PREVIEW])).split())
    return shown[:_PREVIEW] + "…" * (len(shown) > _PREVIEW or len(text) > 10 * _PREVIEW)


def marked(a: str, b: str) -> tuple[list[Piece], list[Piece]]:
    """Both texts with their differences marked, secrets masked and long common stretches cut short."""
    left, right = secrets.mask(a), secrets.mask(b)
    if left == right and a != b:
        left, right = f"{left} [one secret]", f"{right} [another secret]"
    sides: tuple[list[Piece], list[Piece]] = ([], [])
    edits = textdiff.edits(left, right)
    if rest := edits[_MOST_PIECES:]:
        edits[_MOST_PIECES:] = [textdiff.Edit("".join(each.old for each in rest), "".join(each.new for each in rest))]
    for edit in edits:
        for side, run in zip(sides, edit, strict=True):
            if run.isspace() and edit.is_change:
                run = run.encode("unicode_escape").decode().replace(" ", "·")
            if run:
                side.append((_shortened(run, _LONGEST_CHANGE if edit.is_change else _CONTEXT), edit.is_change))
    return sides


def _agree(first: EntryBytes | None, second: EntryBytes | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.data is not None and first.data == second.data:
        return True
    try:
        return decode(first).reply_hash == decode(second).reply_hash
    except Unusable:
        return False


def _shortened(text: str, keep: int) -> str:
    return text if len(text) <= 2 * keep + 20 else f"{text[:keep]} […] {text[-keep:]}"
