"""A registered cache, as one proxied request sees it."""

import logging

from cacheapp.client.flights import Outcome
from cacheapp.client.http.asking import Asked
from cacheapp.client.http.judging import REASONS
from cacheapp.core.errors import CacheappError, Unavailable
from cacheapp.core.reply import Entry, Raw, Reply
from cacheapp.server.models import Cache
from cacheapp.server.services import lookups
from cacheapp.server.services.access import Actor
from cacheapp.server.services.ledger import ledger

logger = logging.getLogger(__name__)


class Keeper:
    def __init__(self, actor: Actor, cache: Cache, asked: Asked) -> None:
        self._actor, self._cache, self._asked = actor, cache, asked

    def hit(self) -> Raw | None:
        """Counts a hit. A miss is left for whatever happens next to count."""
        found = self._find()
        if found is None or found.reply.raw is None:
            return None
        self._count(found)
        return found.reply.raw

    def look_up(self) -> Reply | None:
        found = self._find()
        self._count(found if found and found.reply.raw else None)
        return found.reply if found else None

    def store(self, reply: Reply, *, overwrite: bool) -> Outcome:
        request = self._asked.request
        assert request is not None
        entry = Entry(request.key, reply, prompt=request.prompt() if self._cache.keep_prompts else None)
        try:
            written = lookups.put(self._actor, self._cache, entry, overwrite=overwrite, expect_json=request.expect_json)
        except CacheappError as error:
            return Outcome(reply, held=False, refusal=error.code)
        return Outcome(written.entry.reply, held=True)

    def note_refusal(self, reason: str) -> None:
        detail = f"{reason}: {REASONS[reason]}" if reason in REASONS else reason
        ledger.refusal(self._actor, self._cache, self._asked.key, detail)

    def note_shared(self, *, held: bool) -> None:
        self._count(self._find() if held else None)

    def _find(self) -> Entry | None:
        """A cache that fails is a miss, never a failed model call."""
        request = self._asked.request
        assert request is not None
        try:
            return self._cache.store.lookup(request.key, expect_json=request.expect_json)
        except Unavailable:
            logger.debug("The look-up failed", exc_info=True)
            return None

    def _count(self, found: Entry | None) -> None:
        ledger.lookup(self._actor, self._cache, self._asked.key, found)
