"""Remembers what the files that were read last decode to."""

from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr


class _RecentEntries:
    """Entries by the bytes of their file. Every look-up reads the file, so none can be stale."""

    _BUDGET = 32 * MIB
    _OVERHEAD = 1024

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._weight = 0

    def decode(self, key: str, data: bytes) -> Entry:
        entry = self._entries.get(data)
        if entry is not None and entry.key == key:
            return entry
        entry = harnessr.decode(key, data).entry
        # A prompt is left out because a caller could change it, and it has no simple weight.
        if entry.prompt is None:
            reply = entry.reply
            labels = (reply.model, reply.finish_reason, reply.served_model, reply.response_id, reply.fingerprint)
            texts = (
                reply.text,
                reply.raw.body if reply.raw else None,
                reply.usage.provenance,
                entry.stored_by,
                *labels,
            )
            self._weight += self._OVERHEAD + len(data) + 2 * sum(map(len, filter(None, texts)))
            if self._weight > self._BUDGET:
                self._entries, self._weight = {}, 0
            else:
                self._entries[data] = entry
        return entry


decode = _RecentEntries().decode
