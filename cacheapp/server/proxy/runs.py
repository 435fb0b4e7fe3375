"""The runs that callers of the proxy name with `Cacheapp-Run`."""

import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from django.db import DatabaseError, connection

from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.core.limits import MIB
from cacheapp.runs.active import ActiveRun
from cacheapp.runs.explainer import Explainer
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.new_header import new_header
from cacheapp.runs.record import RunCall
from cacheapp.runs.writer import RecordWriter
from cacheapp.server.auth.access import Actor
from cacheapp.server.index.requests import IndexedRequests
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats.ledger import ledger

logger = logging.getLogger(__name__)
_active: BoundedMemo[object, ActiveRun] = BoundedMemo(MIB)


def named(actor: Actor, cache: RegisteredCache, name: str) -> ActiveRun:
    """A run's id comes from its name, so every worker and node adds to one record."""
    if not (name.isascii() and (name := unquote(name).strip())):
        raise BadInput("Cacheapp-Run must be a name in ASCII. Percent-encode any other character.")
    is_recorded = actor.can_write and not cache.store.frozen

    def begin() -> ActiveRun:
        header = new_header(name, [], "proxy", RunFlags(one_draw=True, no_prompts=not cache.keep_prompts))
        header = replace(header, id=f"proxy-{hashlib.sha256(name.encode()).hexdigest()[:16]}", user=actor.name)
        run = ActiveRun(header, cache.store, remember=False)
        if is_recorded and cache.store.medium:
            cache.store.require_present()
            log = FileRunLog(cache.store.medium)
            with suppress(CacheappError):
                run.header = log.stored_header(header.id) or header
                log.save_header(run.header)
            # Calls end in the event loop, which a network disk that hangs must not hold up.
            on_error = partial(logger.warning, "A run is not recorded. %s")
            run.writer = RecordWriter(log, run.header, on_error, may_block=cache.is_quick)
        return run

    # It begins anew each hour, in case a size limit has deleted its record.
    identity = cache.pk, cache.path, cache.keep_prompts, is_recorded, name, time.time() // 3600
    if (run := _active.get(identity)) is None:
        _active.put(identity, run := begin(), 0)
    return run


def explain_now(cache: RegisteredCache, run: ActiveRun | None, call: RunCall) -> str:
    """The line for an offline miss, outside Django's handling of a request."""
    try:
        ledger.flush()
        return Explainer(cache.store, IndexedRequests(cache)).line(call, run.header if run else None)
    except DatabaseError:
        return ""
    finally:
        connection.close()
