"""The log of who changed what."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import DatabaseError
from django.db.models import QuerySet, Subquery

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.server.models import Cache, Event
from cacheapp.server.services.access import ADMIN, Actor

KEPT = 100_000


def record(actor: Actor, action: str, cache: Cache | None = None, detail: str = "") -> Event | None:
    if cache is not None and not cache.registered:
        return None
    name = cache.name if cache else ""
    event = Event.objects.create(actor=actor.name, action=action, cache=cache, cache_name=name, detail=detail)
    if event.pk % 1000 == 0:
        Event.objects.filter(pk__lte=Subquery(Event.objects.order_by("-pk").values("pk")[KEPT : KEPT + 1])).delete()
    return event


@contextmanager
def unfinished(actor: Actor, verb: str, cache: Cache) -> Iterator[None]:
    """A line that stands while a change is made, and stays if that fails or is killed half-way."""
    event = None
    # A full disk must not stand in the way of the removal that would free it.
    with suppress(DatabaseError):
        event = record(actor, f"began to {verb}", cache, "not finished")
    line = Event.objects.filter(pk=event.pk) if event else Event.objects.none()
    try:
        yield
    except (BadInput, NotFound):
        line.delete()
        raise
    line.delete()


def events(actor: Actor) -> QuerySet[Event]:
    """Newest first. An admin with a list of caches sees only what happened to those."""
    actor.require(ADMIN)
    found = Event.objects.order_by("-pk")
    return found if actor.cache_ids is None else found.filter(cache__in=actor.cache_ids)
