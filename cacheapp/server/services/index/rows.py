"""Reads entry files into index rows. This runs in worker processes, so it imports no Django."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cacheapp import files
from cacheapp.audit import inspection, recording
from cacheapp.audit.recording import Step
from cacheapp.core import keys
from cacheapp.core.counts import MAX_LABEL
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.core.wire import LAST_MOMENT
from cacheapp.server.services.index.terms import extra_terms
from cacheapp.stores import layout

MAX_TEXT = 1_000_000
"""Search covers this many characters of a reply."""

DAY = 24 * 60 * 60
_BATCH_TEXT = 4 * MIB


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
    facets: Facets
    text: str
    extra: str


@dataclass(frozen=True, slots=True)
class Job:
    root: str
    keys: list[str]
    steps: dict[str, list[Step]]


def read_rows(job: Job) -> tuple[list[Row], Job | None]:
    """Rows for the job's files, and a job for the rest if they hold too much text for one batch."""
    rows: list[Row] = []
    length = 0
    for position, key in enumerate(job.keys):
        if length > _BATCH_TEXT:
            return rows, Job(job.root, job.keys[position:], job.steps)
        if row := read_row(job.root, key, job.steps.get(key, ())):
            rows.append(row)
            length += len(row.text) + len(row.extra)
    return rows, None


def read_row(root: str, key: str, steps: Sequence[Step] = ()) -> Row | None:
    # The stamp is taken first: if the file then changes, the row looks stale and is read again.
    status = files.status(layout.entry_path(root, key))
    found = status and inspection.inspect(root, key)
    if not (status and found):
        return None
    entry, codes = found.entry, [code for code, _ in found.problems]
    created = min(max(status.st_mtime, 0), LAST_MOMENT) if entry is None or entry.created is None else entry.created
    if entry is None:
        text, tokens, model, finish, writer = found.problems[0][1], None, None, None, None
    else:
        text, tokens = _searchable(entry), entry.reply.usage.total
        model, finish, writer = entry.reply.model, entry.reply.finish_reason, entry.stored_by
        if difference := recording.differs(steps, entry):
            codes.append(difference[0])
    facets = Facets(
        model=(model or "")[:MAX_LABEL],
        finish_reason=(finish or "")[:MAX_LABEL],
        legacy=keys.is_legacy(key),
        stored_by=(writer or "")[:MAX_LABEL],
        findings=" ".join(codes),
        usable=entry is not None and entry.reply.ok,
        day=int(created // DAY),
    )
    tokens = -1 if tokens is None else tokens
    return Row(key, files.stamp(status), created, status.st_size, tokens, facets, text, extra_terms(text))


def _searchable(entry: Entry) -> str:
    parts = entry.reply.parts
    texts = [entry.reply.text, *parts.further_choices, *(f"{call.name}({call.arguments})" for call in parts.tool_calls)]
    if parts.embedding_sizes:
        texts.append(f"[embeddings: {len(parts.embedding_sizes)} × {parts.embedding_sizes[0]}]")
    return "\n".join(filter(None, texts))[:MAX_TEXT].replace("\0", " ")
