"""Reads entry files into index rows. This runs in worker processes, so it imports no Django."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cacheapp.audit import inspection, recording
from cacheapp.audit.recording import Step
from cacheapp.core import keys
from cacheapp.core.counts import MAX_LABEL
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats.records import Record
from cacheapp.server.index.terms import extra_terms
from cacheapp.stores.reader import Pending

MAX_TEXT = 1_000_000
"""Search covers this many characters of a reply."""

DAY = 24 * 60 * 60
_BATCH_TEXT = 4 * MIB
_STILL_WRITING_SECONDS = 30


class Facets(NamedTuple):
    """The columns of a `Group` that say which entries belong to it."""

    model: str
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
    facets: Facets
    text: str
    extra: str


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
        if record := each.load():
            rows.append(row := read_row(record, batch.steps.get(record.key, ())))
            length += len(row.text) + len(row.extra)
    return rows, None


def read_row(record: Record, steps: Sequence[Step] = ()) -> Row:
    found, key = inspection.inspect(record), record.key
    entry, codes = found.entry, [code for code, _ in found.problems]
    created = (record.time or 0) if entry is None or entry.created is None else entry.created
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
        finish_reason=_label(finish),
        legacy=keys.is_legacy(key),
        stored_by=_label(writer),
        findings=" ".join(codes),
        usable=found.usable,
        day=int(created // DAY),
    )
    tokens = -1 if tokens is None else tokens
    figures = record.stamp, created, record.size, tokens
    return Row(key, *figures, record.place, _recheck(record, entry), facets, text, extra_terms(text))


def _recheck(record: Record, entry: Entry | None) -> float | None:
    """The next moment at which the findings may differ. A file that is new and does not read may be half written."""
    now = time.time()
    if entry is None:
        return now + 1 if record.time and abs(now - record.time) < _STILL_WRITING_SECONDS else None
    moments = (entry.expires or 0, (entry.created or 0) - DAY)
    return min((moment for moment in moments if moment > now), default=None)


def _searchable(entry: Entry) -> str:
    parts = entry.reply.parts
    texts = [entry.reply.text, *parts.further_choices, *(f"{call.name}({call.arguments})" for call in parts.tool_calls)]
    if parts.embedding_sizes:
        texts.append(f"[embeddings: {len(parts.embedding_sizes)} × {parts.embedding_sizes[0]}]")
    return "\n".join(filter(None, texts))[:MAX_TEXT].replace("\0", " ")


def _label(text: str | None) -> str:
    return (text or "")[:MAX_LABEL].replace("\0", "\ufffd")
