"""Which directories are registered as caches."""

import os
from itertools import count
from typing import Any

from django.db.models import QuerySet

from cacheapp import files
from cacheapp.core.errors import BadInput, NotFound
from cacheapp.formats import harnessr
from cacheapp.server import home
from cacheapp.server.models import Cache
from cacheapp.server.services import database, log, names
from cacheapp.server.services.access import ADMIN, OWNER, READ, Actor
from cacheapp.server.services.index import search, syncing, writing
from cacheapp.server.services.memo import Memo
from cacheapp.stores import discovery, layout, media
from cacheapp.stores.discovery import Found

_MOST_AT_ONCE = 50


def visible(actor: Actor) -> QuerySet[Cache]:
    return Cache.objects.all() if actor.cache_ids is None else Cache.objects.filter(pk__in=actor.cache_ids)


def get(actor: Actor, name: str, need: str = READ) -> Cache:
    return _seen_by(actor, name, _load(name), need)


def recent(actor: Actor, name: str, need: str = READ) -> Cache:
    """For look-ups and writes: the registration as it was up to a second ago. Its counters are stale."""
    return _seen_by(actor, name, _recent.get(name), need)


def named_or_at(actor: Actor, reference: str, *, may_be_new: bool = False) -> Cache:
    """For the command line: a registered name, or the path of a cache that need not be registered."""
    root = layout.resolve(reference)
    named, at_path = _load(reference), _at(root)
    if named and named.path != root and os.path.exists(root) and discovery.at(root):
        raise BadInput(
            f"{reference} names both a registered cache and a folder here. "
            f"Write {named.path} or .{os.sep}{reference} to say which."
        )
    if found := named or at_path:
        return _seen_by(actor, reference, found)
    if not os.path.lexists(root) and os.path.basename(reference) == reference:
        how = f" To make the folder, write .{os.sep}{reference}" if may_be_new else ""
        raise NotFound(f"There is no cache named {reference}, and no such folder. See `cacheapp list`.{how}")
    if may_be_new and not os.path.lexists(root):
        return Cache(name=reference, path=root)
    if layout.in_bucket(root) and next(media.bucket_at(root).walk(), None) is None:
        raise NotFound(f"There is nothing under {root}.")
    found_there, *others = discovery.locate(root)
    if others or (found_there.format == harnessr.NAME and found_there.root != root):
        raise BadInput(f"{reference} is not a cache, but holds {found_there.root}. Name the cache itself.")
    return _at(found_there.root) or Cache(name=reference, path=found_there.root, format=found_there.format)


def require_registered(cache: Cache) -> Cache:
    if not cache.registered:
        raise NotFound(f"{cache.path} is not registered. Register it with `cacheapp add`.")
    return cache


def add_all(actor: Actor, path: str, *, name: str | None = None, **options: Any) -> list[Cache]:
    """Register what a user points at: a cache of any format, or a folder with caches just below it."""
    actor.require(OWNER)
    root = layout.resolve(path)
    known = _at(root)
    found = [known.found] if known else discovery.locate(root)
    if len(found) > _MOST_AT_ONCE or (name and len(found) > 1):
        raise BadInput(f"{root} holds {len(found)} caches, such as {found[0].root}. Add them one by one.")
    with database.writing():
        return [add(actor, each, name=name, **options) for each in found]


def add(
    actor: Actor,
    found: Found,
    *,
    name: str | None = None,
    fallback: str | None = None,
    untrusted: bool = False,
    keep_prompts: bool = False,
    demo: bool = False,
    start_over: bool = False,
) -> Cache:
    """Register a cache. For one that is registered already, only what is given changes.

    With `start_over`, an empty folder in place of the one that held the entries is accepted as the cache.
    """
    actor.require(OWNER)
    root = _storable(found.root)
    if found.format != harnessr.NAME and (fallback or keep_prompts):
        raise BadInput(f"{root} is {discovery.TITLES[found.format]}'s cache, so it takes no fallback and no prompts.")
    second = "" if fallback is None else _storable(layout.resolve(fallback))
    if second:
        discovery.check_existing(second)
        if (there := discovery.at(second)) and there[0].format != harnessr.NAME:
            raise BadInput(f"The fallback {second} is not a harnessr cache.")
        if second == root:
            raise BadInput("A cache cannot be its own fallback.")
    with database.writing():
        cache = _at(root)
        is_new = cache is None
        if cache is None:
            cache = Cache(name=free_name(label_of(found)), path=root, format=found.format, demo=demo)
        if name is not None:
            if Cache.objects.filter(name__iexact=names.check(name, "cache")).exclude(path=root).exists():
                raise _taken(name)
            if not is_new and name != cache.name:
                raise BadInput(
                    f"{root} is registered already, as {cache.name}. Remove it first to rename it.", "exists"
                )
            cache.name = name
        if start_over:
            if not (cache.read_only and os.path.isfile(root)):
                discovery.check_existing(root)
            cache.folder_id = ""
        cache.fallback = second or cache.fallback
        cache.keep_prompts |= keep_prompts
        cache.trusted &= not untrusted
        _check_fallbacks(cache)
        cache.save()
        if is_new:
            search.create_table(cache.pk)
        if is_new or untrusted:
            log.record(actor, "added", cache, root if cache.trusted else f"{root}, untrusted")
    _recent.forget()
    return cache


def _check_fallbacks(cache: Cache) -> None:
    if cache.fallback and (other := _at(cache.fallback)) and not other.trusted:
        raise BadInput(f"The fallback is the cache {other.name}, which is not trusted. Trust it first.")


def create(actor: Actor, name: str, *, keep_prompts: bool = False) -> Cache:
    """A new cache, kept in the server's storage."""
    actor.require(OWNER)
    with database.writing():
        check_free(name)
        with files.explained(f"make the cache {name}"):
            base = home.storage()
            root = f"{base}/caches/{name}" if layout.in_bucket(base) else files.make_folder(base, "caches", name)
        if _at(root):
            raise _taken(name)
        if discovery.at(root):
            raise BadInput(
                f"An earlier cache named {name} left entries in {root}. Add that folder, or choose another name.",
                "exists",
            )
        cache = add(actor, Found(root), name=name, keep_prompts=keep_prompts)
    syncing.sync(cache)
    return cache


def remove(actor: Actor, cache: Cache) -> None:
    """Forget a cache and its history. No file of the cache is deleted."""
    actor.require(OWNER)
    require_registered(cache)
    with database.writing():
        writing.drop(cache)
        log.record(actor, "unregistered", cache, cache.path)
        Cache.objects.filter(pk=cache.pk).delete()
    database.scrub()
    _recent.forget()


def set_keep_prompts(actor: Actor, cache: Cache, keep: bool) -> None:
    actor.require(ADMIN)
    cache.require_writable()
    if keep != cache.keep_prompts:
        update(cache, keep_prompts=keep)
        log.record(actor, "changed settings", cache, "keeps prompts" if keep else "keeps no prompts")


def update(cache: Cache, **fields: object) -> None:
    Cache.objects.filter(pk=cache.pk).update(**fields)
    cache.refresh_from_db(fields=list(fields))
    _recent.forget()


def check_free(name: str) -> None:
    if Cache.objects.filter(name__iexact=names.check(name, "cache")).exists():
        raise _taken(name)


def offered() -> list[Found]:
    """The caches in their tools' usual places that are not registered."""
    return [found for found in discovery.usual() if _at(found.root) is None]


def label_of(found: Found) -> str:
    """Other tools' own names for their caches say little: `.dspy_cache`, `41`, `cache.json`."""
    name = os.path.basename(found.root)
    if found.format == harnessr.NAME:
        return name
    stem = os.path.splitext(name.lstrip("."))[0] if os.path.isfile(found.root) else name.lstrip(".")
    return f"{found.format}-{stem}" if stem.isdigit() else found.format if stem == "cache" else stem


def _load(name: str) -> Cache | None:
    cache = Cache.objects.filter(name=name).first() if name.isascii() and name.isprintable() else None
    if cache and cache.fallback_path and Cache.objects.filter(path=cache.fallback_path, trusted=False).exists():
        cache.store.ignore_fallback()
    return cache


def _at(root: str) -> Cache | None:
    return Cache.objects.filter(path=root.encode("utf-8", "replace").decode()).first()


def _seen_by(actor: Actor, name: str, cache: Cache | None, need: str = READ) -> Cache:
    """A cache outside a token's list is answered exactly as one that does not exist."""
    if cache is None or not actor.sees(cache.pk):
        raise NotFound(f"There is no cache named {name!r:.80} for this token.")
    actor.require(need)
    return cache


def _storable(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise BadInput(f"The path {path!r} is not valid UTF-8. Rename the folder.") from None
    return path


def free_name(folder: str) -> str:
    base = names.suggest(folder)
    candidates = (base if number == 1 else f"{base}-{number}" for number in count(1))
    return next(name for name in candidates if not Cache.objects.filter(name__iexact=name).exists())


def _taken(name: str) -> BadInput:
    return BadInput(f"There is already a cache named {name}. Choose another name.", "exists")


_recent = Memo(_load)
