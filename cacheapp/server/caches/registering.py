"""Registers, creates and unregisters caches."""

import os
from contextlib import suppress
from itertools import count
from typing import Any

from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.formats.registry import FORMATS
from cacheapp.runs.config import DEFAULT_FOLDER
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.server import database, home, names, old_pins
from cacheapp.server.auth import log
from cacheapp.server.auth.access import OWNER, Actor
from cacheapp.server.caches.registry import at_location, forget_recent
from cacheapp.server.index import indexer, search, tables
from cacheapp.server.models import RegisteredCache
from cacheapp.stores import discovery, locations
from cacheapp.stores.discovery import Found
from cacheapp.stores.opener import open_files
from cacheapp.system import os_errors, writing

_MOST_AT_ONCE = 50


def add_all(actor: Actor, path: str, *, name: str | None = None, **options: Any) -> list[RegisteredCache]:
    """Register what a user points at: a cache of any format, or a folder with caches just below it."""
    actor.require(OWNER)
    root = locations.resolve(path)
    known = at_location(root)
    found = [Found(known.path, known.store.format)] if known else discovery.locate(root)
    if len(found) > _MOST_AT_ONCE or (name and len(found) > 1):
        raise BadInput(f"{root} holds {len(found)} caches, such as {found[0].root}. Add them one by one.")
    with database.write_transaction():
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
) -> RegisteredCache:
    """Register a cache. For one that is registered already, only what is given changes.

    With `start_over`, an empty folder in place of the one that held the entries is accepted as the cache.
    """
    actor.require(OWNER)
    root = _storable(locations.resolve(found.root))
    if not found.format.is_native and (fallback or keep_prompts):
        raise BadInput(f"{root} is {found.format.title}'s cache, so it takes no fallback and no prompts.")
    second = "" if fallback is None else _storable(locations.resolve(fallback))
    if second:
        _check_listable(second)
        if (there := discovery.at(second)) and not there[0].format.is_native:
            raise BadInput(f"The fallback {second} is not a harnessr cache.")
        if problem := open_files(root, found.format, fallback=second).why_fallback_never_answers():
            raise BadInput(problem)
        if second == root:
            raise BadInput("A cache cannot be its own fallback.")
    with database.write_transaction():
        cache = at_location(root)
        is_new = cache is None
        if cache is None:
            cache = RegisteredCache(name=free_name(label_of(found)), path=root, format=found.format.name, demo=demo)
        if name is not None:
            if RegisteredCache.objects.filter(name__iexact=names.check(name, "cache")).exclude(pk=cache.pk).exists():
                raise _taken(name)
            if not is_new and name != cache.name:
                raise BadInput(
                    f"{root} is registered already, as {cache.name}. Remove it first to rename it.", "exists"
                )
            cache.name = name
        if start_over:
            if found.format.is_native or not os.path.isfile(root):
                _check_listable(root)
            cache.folder_id = ""
        cache.fallback = second or cache.fallback
        # Otherwise, browsing the cache of a run would stop later runs from keeping their requests.
        cache.keep_prompts |= keep_prompts or (is_new and not untrusted and _runs_keep_requests(cache))
        cache.trusted &= not untrusted
        _check_fallbacks(cache)
        cache.save()
        if is_new:
            search.create_table(cache.pk)
        if is_new or untrusted:
            log.record(actor, "added", cache, root if cache.trusted else f"{root}, untrusted")
    forget_recent()
    return cache


def _check_listable(root: str) -> None:
    (discovery.at if locations.in_bucket(root) else locations.check_existing)(root)


def _runs_keep_requests(cache: RegisteredCache) -> bool:
    with suppress(CacheappError):
        if medium := open_files(cache.path, FORMATS[cache.format]).medium:
            return not FileRunLog(medium).find(None).flags.no_prompts
    return False


def _check_fallbacks(cache: RegisteredCache) -> None:
    if cache.fallback and (other := at_location(cache.fallback)) and not other.trusted:
        raise BadInput(f"The fallback is the cache {other.name}, which is not trusted. Trust it first.")


def create(actor: Actor, name: str, *, keep_prompts: bool = False) -> RegisteredCache:
    """Make and register a new cache, kept in the server's storage."""
    actor.require(OWNER)
    with database.write_transaction():
        check_free(name)
        with os_errors.translated(f"make the cache {name}"):
            base = home.storage()
            root = f"{base}/caches/{name}" if locations.in_bucket(base) else writing.make_folder(base, "caches", name)
        if at_location(root):
            raise _taken(name)
        if discovery.at(root):
            raise BadInput(
                f"An earlier cache named {name} left entries in {root}. Add that folder, or choose another name.",
                "exists",
            )
        cache = add(actor, Found(root), name=name, keep_prompts=keep_prompts)
    indexer.sync(cache)
    return cache


def remove(actor: Actor, cache: RegisteredCache) -> str:
    """Forget a cache and its history. No file of the cache is deleted, and the result says where they are."""
    actor.require(OWNER)
    old_pins.move_and_list(cache)
    aside = "".join(f"; {each.path} was set aside, as {each.stored}" for each in cache.set_aside.all())
    with database.write_transaction():
        tables.drop(cache)
        log.record(actor, "unregistered", cache, cache.path + aside)
        RegisteredCache.objects.filter(pk=cache.pk).delete()
    database.scrub()
    forget_recent()
    return f"Unregistered {cache.name}. Its files are still in {cache.path}{aside}"


def check_free(name: str) -> None:
    if RegisteredCache.objects.filter(name__iexact=names.check(name, "cache")).exists():
        raise _taken(name)


def offered() -> list[Found]:
    """The caches in their tools' usual places that are not registered."""
    return [found for found in discovery.usual() if at_location(found.root) is None]


def label_of(found: Found) -> str:
    """A name for a cache. Other tools' own names say little: `.dspy_cache`, `41`, `cache.json`."""
    above, name = os.path.split(found.root)
    if found.format.is_native:
        # Every project has a folder of this name, and a command that is given it must mean the one that is there.
        return f"{os.path.basename(above)[:40]}-{name}" if name == DEFAULT_FOLDER else name
    stem = os.path.splitext(name.lstrip("."))[0] if os.path.isfile(found.root) else name.lstrip(".")
    return f"{found.format.name}-{stem}" if stem.isdigit() else found.format.name if stem == "cache" else stem


def _storable(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise BadInput(f"The path {path!r} is not valid UTF-8. Rename the folder.") from None
    return path


def free_name(folder: str) -> str:
    base = names.suggest(folder)
    candidates = (base if number == 1 else f"{base}-{number}" for number in count(1))
    return next(name for name in candidates if not RegisteredCache.objects.filter(name__iexact=name).exists())


def _taken(name: str) -> BadInput:
    return BadInput(f"There is already a cache named {name}. Choose another name.", "exists")
