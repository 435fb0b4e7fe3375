"""Reads the entry under a key for a look-up, and remembers those that are asked for again."""

from itertools import chain

from cacheapp.core.bounded import BoundedMemo, SecondAsk
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr, layout
from cacheapp.stores.medium import Medium
from cacheapp.system import files

_entries: BoundedMemo[bytes, Entry] = BoundedMemo(48 * MIB)
_asked = SecondAsk()


def read_entry(medium: Medium, key: str) -> Entry | None:
    try:
        data = medium.read(layout.relative_path(key))
    except OSError as error:
        raise files.translate_os_error(error, f"read from {medium.root}") from error
    return None if data is None else _decode(key, data)


def _decode(key: str, data: bytes) -> Entry:
    """Decode a file, or recall what the same bytes gave. Every look-up reads the file, so none can be stale."""
    entry = _entries.get(data)
    if entry is not None and entry.key == key:
        return entry
    entry = harnessr.decode(key, data).entry
    # One with a prompt is not kept, because a caller could change that.
    if entry.prompt is None and _asked.again(key):
        reply = entry.reply
        labels = (reply.model, reply.finish_reason, reply.served_model, reply.response_id, reply.fingerprint)
        texts: tuple[str | None, ...] = (
            reply.text,
            reply.raw.body if reply.raw else "",
            reply.usage.provenance,
            entry.stored_by,
            *labels,
        )
        texts += (entry.request.url, entry.request.body, *chain(*entry.request.headers)) if entry.request else ()
        _entries.put(data, entry, len(data) + 2 * sum(len(text or "") for text in texts))
    return entry
