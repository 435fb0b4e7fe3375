"""Look-ups and writes on a registered cache: access, trust and counting around the store's own rules."""

from dataclasses import replace

from cacheapp.core import keys
from cacheapp.core.errors import AccessDenied, Frozen, NotStorable
from cacheapp.core.reply import Entry
from cacheapp.server.models import Cache
from cacheapp.server.services import presence
from cacheapp.server.services.access import WRITE, Actor
from cacheapp.server.services.entries import examine
from cacheapp.server.services.ledger import ledger
from cacheapp.stores.base import Written


def look_up(
    actor: Actor, cache: Cache, key: str, legacy_key: str | None, *, expect_json: bool = False, count: bool = True
) -> Entry | None:
    require_trusted(cache)
    if cache.read_only:
        return _shown(cache, key)
    found = cache.store.lookup(key, legacy_key, expect_json=expect_json)
    if found is None:
        presence.require_quickly(cache)
    if count:
        ledger.lookup(actor, cache, key, found)
    return found


def put_noting_refusal(
    actor: Actor, cache: Cache, entry: Entry, *, overwrite: bool = False, expect_json: bool = False
) -> Written:
    """Recent activity says why a reply was refused."""
    try:
        return put(actor, cache, entry, overwrite=overwrite, expect_json=expect_json)
    except (NotStorable, Frozen) as error:
        ledger.refusal(actor, cache, entry.key, error.code)
        raise


def put(actor: Actor, cache: Cache, entry: Entry, *, overwrite: bool, expect_json: bool) -> Written:
    actor.require(WRITE)
    require_trusted(cache)
    presence.require_quickly(cache)
    entry = replace(entry, stored_by=actor.name, prompt=entry.prompt if cache.keep_prompts else None)
    written = cache.store.put(entry, replace=overwrite, expect_json=expect_json)
    if written.stored:
        ledger.write(actor, cache, entry.key, replaced=written.replaced)
    return written


def require_trusted(cache: Cache) -> None:
    if not cache.trusted:
        raise AccessDenied(
            f"The cache {cache.name} is not trusted yet. An admin must read its audit and trust it.", "untrusted"
        )


def _shown(cache: Cache, key: str) -> Entry | None:
    """Another tool's entry. It saves no model call, so it is not counted."""
    presence.require(cache)
    return next((examined.entry for examined in examine(cache, [keys.listed_key(key)])), None)
