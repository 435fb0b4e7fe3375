"""Erases from the database the text of entries that are deleted for good."""

import re
from collections.abc import Iterable

from cacheapp.audit import inspection
from cacheapp.audit.recording import text_match
from cacheapp.server.index import indexer, tables
from cacheapp.server.models import Audit, IndexedCall, LogLine, RegisteredCache, ShelvedUse, Verification
from cacheapp.server.recordings import steps

_LOGGED_SEARCH = re.compile(r"search: (?!not logged).*\)", re.DOTALL)


def blank_recorded(cache: RegisteredCache, keys: Iterable[str]) -> None:
    """Blank the steps of attached recordings that repeat these entries' replies."""
    if steps.attached(cache).exists():
        for batch in indexer.batched(keys):
            reader = cache.store.reader()
            entries = (found.entry for found in inspection.inspect_all(reader.pending(reader.held(batch))))
            matches = [text_match(entry.reply.model, entry.reply.text) for entry in entries if entry]
            steps.blank(steps.under_keys(cache, batch) | steps.attached(cache).filter(key="", match__in=matches))


def scrub(cache: RegisteredCache, keys: Iterable[str] = ()) -> None:
    """Leave no text of removed entries in the database's files. A stored audit quotes some.

    This runs also where no file was found: an earlier purge may have failed after it deleted them.
    """
    for batch in indexer.batched(keys):
        ShelvedUse.objects.filter(cache=cache, key__in=batch).delete()
    for line in LogLine.objects.filter(cache_name=cache.name, detail__contains="search: "):
        LogLine.objects.filter(pk=line.pk).update(detail=_LOGGED_SEARCH.sub("search: not logged)", line.detail))
    Audit.objects.filter(cache=cache).delete()
    # A check against the model costs money, and quotes no removed entry if the cache is as it was then.
    if (checks := Verification.objects.filter(cache=cache)).exists():
        checks.exclude(digest=cache.store.digest()).delete()
    cache.activity.exclude(request="").update(request="")
    IndexedCall.objects.filter(run__cache=cache, cause__isnull=False).update(cause=None)
    tables.scrub(cache)
