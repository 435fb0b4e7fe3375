"""Takes a batch of pushed entry files, as it takes any write."""

import time
from dataclasses import replace
from datetime import timedelta

from django.utils import timezone

from cacheapp.audit import inspection
from cacheapp.core import keys
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.server import database
from cacheapp.server.auth import log
from cacheapp.server.auth.access import WRITE, Actor
from cacheapp.server.caches import registry
from cacheapp.server.index import indexer
from cacheapp.server.models import LogLine, RegisteredCache
from cacheapp.server.stats.ledger import ledger
from cacheapp.stores import bundle
from cacheapp.stores.writes import Receipt, storable
from cacheapp.transfer.importing import Importer
from cacheapp.transfer.offers import EntryOffer
from cacheapp.transfer.selected import Selected

_ONE_PUSH = timedelta(minutes=2)


def receive(actor: Actor, cache: RegisteredCache, body: bytes, *, keep_removed: bool, as_versions: bool) -> Receipt:
    actor.require(WRITE)
    registry.require_trusted(cache)
    records, receipt = list(bundle.unpack(body)), Receipt()

    def rewrite(entry: Entry) -> Entry:
        if not actor.is_admin:
            # A 64-bit key can be made to collide, so only an admin may plant one.
            keys.current_key(entry.key)
        return replace(storable(entry), stored_by=actor.name)

    def on_stored(key: str) -> None:
        receipt.stored.add(key)
        if not as_versions:
            ledger.record(actor, cache, CacheEvent(key, Outcome.STORED, None, time.time()))

    what = Selected(prompts=cache.keep_prompts)
    importer = Importer(cache.store, what, keep_removed, as_versions=as_versions, rewrite=rewrite, on_stored=on_stored)
    importer.on_prompted = receipt.prompted.add
    try:
        importer.add(EntryOffer(record.key, inspection.inspect(record)) for record in records)
    finally:
        _log(actor, cache, 0 if as_versions else len(receipt.stored))
    indexer.refresh(cache, receipt.prompted)
    receipt.refused = {skip.where: (skip.reason, skip.message) for skip in importer.result.skipped}
    return receipt


def _log(actor: Actor, cache: RegisteredCache, count: int) -> None:
    """The batches of one push share a line."""
    if count:
        with database.write_transaction():
            recent = LogLine.objects.filter(cache=cache, time__gt=timezone.now() - _ONE_PUSH)
            if line := recent.filter(actor=actor.name, action="pushed").last():
                count += int(line.detail.split()[0].replace(",", ""))
                line.delete()
            log.record(actor, "pushed", cache, counted(count))
