"""Two caches side by side: what only one has, what agrees, and what differs."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from cacheapp.audit import secrets
from cacheapp.audit.inspection import decode, gaps
from cacheapp.core.errors import Unusable
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry
from cacheapp.formats import layout
from cacheapp.formats.records import Record
from cacheapp.stores.reader import Reader

Piece = tuple[str, bool]
"""A run of text, and whether the other side lacks it."""

# Words, except in scripts without spaces, where each character is compared.
_TOKEN = re.compile(r"[^\W\u2e80-\u9fff\u0e00-\u0eff]+|\s+|.", re.DOTALL)
_MOST_COMPARISONS = 25_000_000
_CONTEXT, _LONGEST_CHANGE = 160, 4000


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
            first, second = next(a.records([key]), None), next(b.records([key]), None)
            (result.same if _agree(first, second) else result.different).append(key)
        progress(done, len(layout.SHARDS))
    result.unread = [
        f"In the {side} cache, {gap}" for side, each in (("first", a), ("second", b)) for gap in gaps(each)
    ]
    return result


def reply_text(reader: Reader, key: str) -> str:
    """All that is compared of an entry, as text. An unusable one is its reason, in brackets."""
    record = reader.find(key)
    try:
        return "[gone]" if record is None else spelled_out(decode(record))
    except Unusable as error:
        return f"[{error.code}: {error}]"


def spelled_out(entry: Entry) -> str:
    reply = entry.reply
    lines = [reply.text] if reply.ok else ["[failed call]", reply.text]
    lines += [f"[choice {number}] {text}" for number, text in enumerate(reply.parts.further_choices, 2)]
    lines += [f"[tool call] {call.name}({call.arguments})" for call in reply.parts.tool_calls]
    if reply.parts.embedding_sizes:
        lines.append(f"[embeddings] {reply.parts.embedding_summary}")
    return "\n".join(lines)


def marked(a: str, b: str) -> tuple[list[Piece], list[Piece]]:
    """Both texts with their differences marked, secrets masked and long common stretches cut short."""
    left, right = _TOKEN.findall(secrets.mask(a)), _TOKEN.findall(secrets.mask(b))
    if left == right and a != b:
        left, right = [*left, " [one secret]"], [*right, " [another secret]"]
    sides: tuple[list[Piece], list[Piece]] = ([], [])
    for same, left_run, right_run in _runs(left, right):
        for side, run in zip(sides, ("".join(left_run), "".join(right_run)), strict=True):
            if run.isspace() and not same:
                run = run.encode("unicode_escape").decode().replace(" ", "·")
            if run:
                side.append((_shortened(run, _CONTEXT if same else _LONGEST_CHANGE), not same))
    return sides


def _agree(first: Record | None, second: Record | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.data is not None and first.data == second.data:
        return True
    try:
        return spelled_out(decode(first)) == spelled_out(decode(second))
    except Unusable:
        return False


def _runs(left: list[str], right: list[str]) -> Iterator[tuple[bool, list[str], list[str]]]:
    """difflib takes quadratic time or worse, so it sees only the middle, and only a small one."""
    start = _common(left, right)
    end = _common(left[start:][::-1], right[start:][::-1])
    middle_left, middle_right = left[start : len(left) - end], right[start : len(right) - end]
    yield True, left[:start], right[:start]
    # Spaces are left out of the count: as junk, they cost difflib nothing.
    if _words(middle_left) * _words(middle_right) > _MOST_COMPARISONS:
        yield False, middle_left, middle_right
    else:
        for tag, i, j, k, m in difflib.SequenceMatcher(str.isspace, middle_left, middle_right).get_opcodes():
            yield tag == "equal", middle_left[i:j], middle_right[k:m]
    yield True, left[len(left) - end :], right[len(right) - end :]


def _words(tokens: list[str]) -> int:
    return sum(not token.isspace() for token in tokens)


def _common(left: list[str], right: list[str]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((position for position, (one, other) in pairs if one != other), min(len(left), len(right)))


def _shortened(text: str, keep: int) -> str:
    return text if len(text) <= 2 * keep + 20 else f"{text[:keep]} […] {text[-keep:]}"
