"""A run as a table for analysis: one row for each call, in order."""

import json
from collections.abc import Iterator
from typing import Any

from cacheapp import providers
from cacheapp.core import conversation
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import iso_time
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import Blanker
from cacheapp.runs.record import COMPANION, RunCall, RunRecord
from cacheapp.runs.replies import reply_of, require_replies
from cacheapp.runs.submissions import Submissions
from cacheapp.stores.base import Store
from cacheapp.transfer import spreadsheet
from cacheapp.transfer.export import refuse_secret

_COLUMNS = (
    *("time", "question", "text", "tool_calls", "draw", "scope", "outcome", "reason", "seconds"),
    *("tokens", "input_tokens", "output_tokens", "cost", "model", "served_model", "finish_reason", "key", "reply"),
    "refusal",
)


def export(
    store: Store, record: RunRecord, format: str, *, prompts: bool = True, allows_secrets: bool = False
) -> Iterator[bytes]:
    """Raises `BadInput` now, before the first row, if the cache lacks any of the run's replies."""
    if format not in ("jsonl", "csv"):
        raise BadInput("The calls of a run are a table, so their format is jsonl or csv.")
    require_replies(store, record)
    for held in filter(None, (reply_of(store, call) for call in (() if allows_secrets else record.calls))):
        refuse_secret(held.entry, providers.secret_in(held.entry))
    blanker = Blanker() if prompts else None
    submissions = Submissions(store, record)
    rows = (_row(store, call, blanker, submissions) for call in record.calls if call.outcome != COMPANION)
    return _csv(rows) if format == "csv" else (json.dumps(row).encode() + b"\n" for row in rows)


def prompt_of(call: RunCall, entry: Entry | None) -> Any:
    """What a call asked. None if neither its record nor its entry kept that."""
    return conversation.prompt(call.request.fields()) if call.request else entry and entry.question()


def _row(store: Store, call: RunCall, blanker: Blanker | None, submissions: Submissions) -> dict[str, Any]:
    """Without a `blanker` the question is left out."""
    entry = held.entry if (held := reply_of(store, call)) else None
    reply, usage = entry.reply if entry else None, call.usage
    asking, asked = submissions.of(call.request or (entry.request if entry else None)) or (call, entry)
    question = blanker.text(conversation.question(conversation.read(prompt_of(asking, asked)))) if blanker else ""
    tool_calls = reply and [{"name": each.name, "arguments": each.arguments} for each in reply.parts.tool_calls]
    values = (
        *(iso_time(call.time), question or None, reply and reply.text, tool_calls or None),
        *(asking.draw, asking.scope or None, call.outcome, call.reason, call.seconds),
        *((usage.total, usage.input, usage.output) if usage else (None,) * 3),
        *(call.cost, call.model, reply and (reply.served_model or reply.model), reply and reply.finish_reason),
        *(call.key or None, entry and entry.reply_hash),
        (reply and reply.parts.refusal) or None,
    )
    return dict(zip(_COLUMNS, values, strict=True))


def _csv(rows: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    yield spreadsheet.heading(_COLUMNS)
    for row in rows:
        row["tool_calls"] = "\n".join(f"{each['name']}({each['arguments']})" for each in row["tool_calls"] or ())
        yield spreadsheet.row(spreadsheet.as_text(cell) if isinstance(cell, str) else cell for cell in row.values())
