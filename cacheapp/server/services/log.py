"""The log of who changed what."""

from django.db.models import QuerySet

from cacheapp.server.models import Cache, Event
from cacheapp.server.services.access import ADMIN, Actor

KEPT = 100_000


def record(actor: Actor, action: str, cache: Cache | None = None, detail: str = "") -> None:
    if cache is None or cache.registered:
        name = cache.name if cache else ""
        event = Event.objects.create(actor=actor.name, action=action, cache=cache, cache_name=name, detail=detail)
        if event.pk % 1000 == 0:
            Event.objects.filter(pk__lte=event.pk - KEPT).delete()


def events(actor: Actor) -> QuerySet[Event]:
    """Newest first. An admin with a list of caches sees only what happened to those."""
    actor.require(ADMIN)
    found = Event.objects.order_by("-pk")
    return found if actor.cache_ids is None else found.filter(cache__in=actor.cache_ids)
