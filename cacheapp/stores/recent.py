"""Remembers what the files that were read last decode to."""

from cacheapp.core.bounded import Bounded
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr

_entries: Bounded[bytes, Entry] = Bounded(48 * MIB)


def decode(key: str, data: bytes) -> Entry:
    """Entries are kept by the bytes of their file. Every look-up reads the file, so none can be stale."""
    entry = _entries.get(data)
    if entry is not None and entry.key == key:
        return entry
    entry = harnessr.decode(key, data).entry
    # One with a prompt is not kept, because a caller could change that.
    if entry.prompt is None:
        reply = entry.reply
        labels = (reply.model, reply.finish_reason, reply.served_model, reply.response_id, reply.fingerprint)
        texts = (reply.text, reply.raw.body if reply.raw else "", reply.usage.provenance, entry.stored_by, *labels)
        _entries.put(data, entry, len(data) + 2 * sum(len(text or "") for text in texts))
    return entry
