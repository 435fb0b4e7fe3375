"""The log of who changed what."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import DatabaseError
from django.db.models import QuerySet, Subquery

from cacheapp.core.errors import AccessDenied, BadInput, Cancelled, NotFound
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.models import LogLine, RegisteredCache

KEPT = 100_000


def record(
    actor: Actor, action: str, cache: RegisteredCache | None = None, detail: str = "", batch: str | None = None
) -> LogLine:
    name = cache.name if cache else ""
    event = LogLine.objects.create(
        actor=actor.name, action=action, cache=cache, cache_name=name, detail=detail, batch=batch or ""
    )
    if event.pk % 1000 == 0:
        LogLine.objects.filter(pk__lte=Subquery(LogLine.objects.order_by("-pk").values("pk")[KEPT : KEPT + 1])).delete()
    return event


@contextmanager
def unfinished(actor: Actor, verb: str, cache: RegisteredCache) -> Iterator[None]:
    """Log the action as unfinished, and delete that line when the block succeeds or is refused."""
    event = None
    # A full disk must not stand in the way of the removal that would free it.
    with suppress(DatabaseError):
        event = record(actor, f"began to {verb}", cache, "not finished")
    line = LogLine.objects.filter(pk=event.pk) if event else LogLine.objects.none()
    try:
        yield
    except (AccessDenied, BadInput, Cancelled, NotFound):
        line.delete()
        raise
    line.delete()


def events(actor: Actor) -> QuerySet[LogLine]:
    """The log, newest first. An admin with a list of caches sees only what happened to those."""
    actor.require(ADMIN)
    found = LogLine.objects.order_by("-pk")
    return found if actor.cache_ids is None else found.filter(cache__in=actor.cache_ids)
