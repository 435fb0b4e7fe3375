"""Turns a command's CACHE argument into something to work on. Django starts only where it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cacheapp.audit.sources import Source, open_source
from cacheapp.core.errors import NotFound
from cacheapp.server import boot, home
from cacheapp.server.services.access import Actor, command_line
from cacheapp.stores import layout

if TYPE_CHECKING:
    from cacheapp.server.models import Cache


def start() -> Actor:
    """Call before importing a service: they need Django's models."""
    boot.setup()
    boot.migrate()
    return command_line()


def open_cache(reference: str) -> "tuple[Actor, Cache]":
    layout.resolve(reference)
    actor = start()
    from cacheapp.server.services import caches

    return actor, caches.named_or_at(actor, reference)


def registered(reference: str) -> "Cache | None":
    """For commands that only read. A path that exists is taken as a path, and needs no database."""
    if os.path.exists(layout.resolve(reference)) or os.path.basename(reference) != reference:
        return None
    if not home.has_database():
        raise NotFound(f"There is no cache named {reference}, and no such folder or archive.")
    _, cache = open_cache(reference)
    from cacheapp.server.services import presence

    presence.require(cache)
    return cache


@contextmanager
def source(reference: str) -> Iterator[Source]:
    cache = registered(reference)
    if cache is None:
        with open_source(reference) as opened:
            yield opened
    else:
        from cacheapp.server.services import audits

        yield audits.source_of(cache)
