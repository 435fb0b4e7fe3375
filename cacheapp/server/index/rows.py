"""Reads entry files into index rows. This runs in worker processes, so it imports no Django."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cacheapp.audit import inspection, recording
from cacheapp.audit.inspection import Inspection
from cacheapp.audit.recording import Step
from cacheapp.core import conversation, jsontext, keys
from cacheapp.core.jsontypes import MAX_LABEL
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.formats.interface import EntryBytes
from cacheapp.runs import outline, similar
from cacheapp.server.index import terms
from cacheapp.server.index.terms import SearchText, extra_terms
from cacheapp.stores.reader import Pending
from cacheapp.stores.versions import HASH_DIGITS

MAX_TEXT = 1_000_000
"""Search covers this many characters of a reply, and of a prompt."""
SEPARATOR = " \ue000 "
"""Between the messages of a prompt, so that no phrase runs from one into the next."""

DAY = 24 * 60 * 60
_LONG_MESSAGE = 200
_HOLDS_JSON = re.compile(r'"\s*:|\\u[0-9a-fA-F]{4}|(?:\A|```json)\s*["\[{]|\[\s*"').search
_BATCH_TEXT = 4 * MIB
_STILL_WRITING_SECONDS = 30


class Facets(NamedTuple):
    """The columns of a `Group` that say which entries belong to it."""

    model: str
    served_model: str
    finish_reason: str
    legacy: bool
    stored_by: str
    findings: str
    usable: bool
    day: int


class Row(NamedTuple):
    key: str
    stamp: int
    created: float
    size: int
    tokens: int
    place: str
    recheck: float | None
    reply: str
    facets: Facets
    search: SearchText
    long_messages: dict[str, str]
    """By mark, the long messages of the prompt but for its question. They may be shared with other rows."""

    @property
    def length(self) -> int:
        return sum(map(len, (*self.search, *self.long_messages.values())))


@dataclass(frozen=True, slots=True)
class RowBatch:
    entries: list[Pending]
    steps: dict[str, list[Step]]


def read_rows(batch: RowBatch) -> tuple[list[Row], RowBatch | None]:
    """Rows for the job's entries, and a job for the rest if they hold too much text for one batch."""
    rows: list[Row] = []
    length = 0
    for position, each in enumerate(batch.entries):
        if length > _BATCH_TEXT:
            return rows, RowBatch(batch.entries[position:], batch.steps)
        if stored := each.load():
            rows.append(row := read_row(stored, batch.steps.get(stored.key, ())))
            length += row.length
    return rows, None


def read_row(stored: EntryBytes, steps: Sequence[Step] = ()) -> Row:
    return row_of(inspection.inspect(stored), steps)


def row_of(found: Inspection, steps: Sequence[Step] = ()) -> Row:
    stored, key = found.stored, found.key
    entry, codes = found.entry, [code for code, _ in found.problems]
    created = (stored.time or 0) if entry is None or entry.created is None else entry.created
    if entry is None:
        text, tokens, model, finish, writer = (
            found.problems[0][1].replace("\0", " ").encode(errors="replace").decode(),
            None,
            None,
            None,
            None,
        )
    else:
        text, tokens = _searchable(entry), entry.reply.usage.total
        model, finish, writer = entry.reply.model, entry.reply.finish_reason, entry.stored_by
        if difference := recording.differs(steps, entry):
            codes.append(difference[0])
    facets = Facets(
        model=_label(model),
        served_model=_label(entry.reply.served_model if entry else None),
        finish_reason=_label(finish),
        legacy=keys.is_legacy(key),
        stored_by=_label(writer),
        findings=" ".join(codes),
        usable=found.usable,
        day=int(created // DAY),
    )
    tokens = -1 if tokens is None else tokens
    figures = stored.stamp, created, stored.size, tokens
    prompt, marks, long_messages = _prompt(entry, steps) if entry else ("", "", {})
    searched = SearchText(text, extra_terms(text), prompt, marks)
    reply = entry.reply_hash[:HASH_DIGITS] if entry and stored.format == harnessr.FORMAT.name else ""
    return Row(key, *figures, stored.place, _recheck(stored, entry), reply, facets, searched, long_messages)


def _prompt(entry: Entry, steps: Sequence[Step]) -> tuple[str, str, dict[str, str]]:
    """A prompt's question and short messages, their extra terms with the request's marks, and its long messages."""
    fields = entry.request.fields() if entry.request else {}
    asked = entry.prompt if entry.prompt is not None or not entry.request else conversation.prompt(fields)
    turns = conversation.read(next((step.prompt for step in steps), None) if asked is None else asked)
    if not (turns or entry.request):
        return "", "", {}
    question = conversation.question(turns)
    parts = (part for turn in turns for part in turn.parts if part.kind != conversation.MEDIA)
    texts = (_readable(f"{part.name} {part.text}".strip() if part.name else part.text) for part in parts)
    short: list[str] = []
    long_messages, room = {}, MAX_TEXT
    for text in dict.fromkeys([_readable(question), *texts]):
        text, room = text[: max(room, 0)].replace("\0", " "), room - len(text)
        if short and len(text) >= _LONG_MESSAGE:
            long_messages[terms.mark(similar.stable_hash(text))] = text
        elif text or not short:
            short.append(text)
    own = SEPARATOR.join(short)
    marks = [0, *similar.signatures(outline.outline(entry.request, fields=fields), question)] if entry.request else []
    return own, " ".join([extra_terms(own), *map(terms.mark, marks)]), long_messages


def _readable(text: str) -> str:
    """In JSON, a word after an escaped line end and one with an escaped letter would not be found."""
    return jsontext.unescape(text) if "\\" in text and _HOLDS_JSON(text) else text


def _recheck(stored: EntryBytes, entry: Entry | None) -> float | None:
    """The next moment at which the findings may differ. A file that is new and does not read may be half written."""
    now = time.time()
    if entry is None:
        return now + 1 if stored.time and abs(now - stored.time) < _STILL_WRITING_SECONDS else None
    moments = (entry.expires or 0, (entry.created or 0) - DAY)
    return min((moment for moment in moments if moment > now), default=None)


def _searchable(entry: Entry) -> str:
    parts = entry.reply.parts
    texts = [*map(_readable, (entry.reply.text, *parts.further_choices)), *(f"[{piece}]" for piece in parts.media)]
    texts += [f"{call.name}({jsontext.unescape(call.arguments)})" for call in parts.tool_calls]
    texts += [f"[refusal] {parts.refusal}"] * bool(parts.refusal)
    if parts.embedding_sizes:
        texts.append(f"[embeddings: {len(parts.embedding_sizes)} × {parts.embedding_sizes[0]}]")
    return "\n".join(filter(None, texts))[:MAX_TEXT].replace("\0", " ")


def _label(text: str | None) -> str:
    return (text or "")[:MAX_LABEL].replace("\0", "\ufffd")
