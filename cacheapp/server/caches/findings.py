"""Acts on an audit's findings: accepts them, or sets flagged files aside. Both are logged, and can be undone."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cacheapp.audit.findings import DANGER, KINDS, Finding, check_codes
from cacheapp.audit.report import Report
from cacheapp.core.errors import BadInput, NotFound, Unavailable
from cacheapp.core.limits import MAX_ARCHIVE_BYTES
from cacheapp.formats import layout
from cacheapp.runs import upkeep
from cacheapp.server import database, home, old_pins
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, Actor
from cacheapp.server.background import audits
from cacheapp.server.models import Audit, RegisteredCache, SetAsideFile
from cacheapp.stores import locations
from cacheapp.system import os_errors, writing


class TickedFinding(NamedTuple):
    code: str
    target: str
    stamp: int | None = None
    """The change stamp that its entry or file had in the audit that was shown."""


def accept(actor: Actor, cache: RegisteredCache, choices: Collection[TickedFinding]) -> int:
    """Accept these findings, for as long as their entries and files stay as they are. Returns how many."""
    actor.require(ADMIN)
    chosen = still_listed(cache, choices)
    with cache.store.reader() as reader, database.write_transaction():
        for each in chosen:
            facts = {"sha256": audits.sha256_of(reader, each), "actor": actor.name}
            cache.accepted.update_or_create(code=each.code, place=each.target, defaults=facts)
            log.record(actor, "accepted a finding", cache, f"{each.code} in {each.place}")
    _audit_again(cache)
    return len(chosen)


def accept_kind(actor: Actor, cache: RegisteredCache, code: str) -> None:
    """Accept every finding of a kind, now and later. Dangers are accepted only one by one."""
    actor.require(ADMIN)
    if KINDS[check_codes([code]).pop()].severity == DANGER:
        raise BadInput(f"{code} is a danger, so each such finding must be accepted by itself.")
    cache.accepted.get_or_create(code=code, place="", defaults={"actor": actor.name})
    log.record(actor, "accepted findings", cache, f"every {code}, now and later")
    _audit_again(cache)


def withdraw(actor: Actor, cache: RegisteredCache, acceptance: int) -> None:
    actor.require(ADMIN)
    if not (found := cache.accepted.filter(pk=acceptance).first()):
        raise NotFound("That acceptance has been withdrawn already.")
    found.delete()
    log.record(actor, "withdrew an acceptance", cache, f"{found.code} in {found.place or 'every entry'}")
    _audit_again(cache)


def set_aside(actor: Actor, cache: RegisteredCache, choices: Collection[TickedFinding]) -> int:
    """Move files that the last audit flagged into the data directory, where nothing loads them. Returns how many."""
    actor.require(ADMIN)
    flagged = sorted({each.target for each in still_listed(cache, choices) if each.is_about_a_file})
    _refuse_pinned(cache, flagged)
    try:
        for path in flagged:
            original = _full_path(cache, path)
            with os_errors.translated(f"set {path} aside"):
                stored = os.path.join(tempfile.mkdtemp(dir=writing.make_folder(str(home.prepare()), "aside")), "file")
                _take(original, stored)
            cache.set_aside.create(path=path, original=original, stored=stored)
            log.record(actor, "set a file aside", cache, path)
    finally:
        _audit_again(cache)
    return len(flagged)


def put_back(actor: Actor, cache: RegisteredCache, file_id: int) -> str:
    """Return a file to where it was, unless another has come there. Returns its path."""
    actor.require(ADMIN)
    if not (found := cache.set_aside.filter(pk=file_id).first()):
        raise NotFound("That file has been put back already.")
    if not os.path.lexists(found.stored):
        raise Unavailable(f"{found.path} is not in this node's data directory. Another node may have set it aside.")
    original = _full_path(cache, found.path)
    folder, _, name = original.rpartition("/")
    bucket = locations.bucket_at(folder) if locations.in_bucket(original) else None
    if bucket.info(name) if bucket else os.path.lexists(original):
        raise BadInput(f"There is a new file at {found.path}, so the old one stays aside.", "exists")
    with os_errors.translated(f"put {found.path} back"):
        if bucket:
            bucket.overwrite(name, Path(found.stored))
        else:
            os.makedirs(os.path.dirname(original), exist_ok=True)
            shutil.move(found.stored, original)
        shutil.rmtree(os.path.dirname(found.stored))
    found.delete()
    log.record(actor, "put a file back", cache, found.path)
    _audit_again(cache)
    return found.path


def delete_aside(actor: Actor, cache: RegisteredCache, file: SetAsideFile) -> None:
    """Delete a file that was set aside, for good."""
    actor.require(ADMIN)
    if not os.path.lexists(file.stored):
        raise Unavailable(f"{file.path} is not in this node's data directory. Another node may have set it aside.")
    with os_errors.translated(f"delete {file.path}"):
        shutil.rmtree(os.path.dirname(file.stored))
    file.delete()
    log.record(actor, "deleted a file", cache, file.path)


def still_listed(cache: RegisteredCache, choices: Collection[TickedFinding]) -> list[Finding]:
    """The findings that were chosen. Raises `BadInput` if one is no longer listed, or what it is about has changed."""
    audit = audits.last(cache)
    listed = Report.from_json(audit.report).findings if audit and audit.report else ()
    wanted = {(each.code, each.target) for each in choices}
    chosen = [each for each in listed if (each.code, each.target) in wanted]
    if wanted - {(each.code, each.target) for each in chosen}:
        raise BadInput("The audit has changed since you ticked those, so nothing was done. Read it again.", "changed")
    now = audits.stamps_of(cache, chosen)
    if changed := sorted(each.target for each in choices if each.stamp not in (None, now.get(each.target))):
        raise BadInput(f"{changed[0]} has changed since that audit, so nothing was done. Audit again.", "changed")
    return chosen


def _refuse_pinned(cache: RegisteredCache, paths: Collection[str]) -> None:
    for pin in old_pins.move_and_list(cache):
        versions = {each.path for each, runs in upkeep.version_owners(cache.store).items() if pin.id in runs}
        for path in paths:
            if path in versions or path.startswith(f"{layout.RUNS}/{pin.id}."):
                raise BadInput(f"{path} belongs to the pinned run {pin.label}. Unpin that first.", "changed")


def _full_path(cache: RegisteredCache, path: str) -> str:
    """Where a finding's file is. A path that leaves the audited folder, or passes through a link, is refused."""
    top = audits.source_of(cache).top
    with cache.store.reader() as reader:
        folder = reader.folder
    if locations.in_bucket(folder):
        full = "s3:/" + posixpath.normpath(f"/{folder.removeprefix('s3://')}/{path}")
        is_inside = full.startswith(f"{top}/")
    else:
        full = os.path.normpath(os.path.join(folder, path))
        is_inside = full.startswith(top + os.sep) and os.path.realpath(os.path.dirname(full)) == os.path.dirname(full)
    if not is_inside or (path == layout.CHECKSUMS and not os.path.islink(full)):
        raise BadInput(f"{path} cannot be set aside. It is the cache itself, its frozen list, or outside its folder.")
    return full


def _take(original: str, stored: str) -> None:
    if not locations.in_bucket(original):
        shutil.move(original, stored)
        return
    root, _, rest = original.removeprefix("s3://").partition("/")
    bucket, (folder, _, name) = locations.bucket_at(f"s3://{root}"), rest.rpartition("/")
    if (source := bucket.open(rest, MAX_ARCHIVE_BYTES)) is None:
        raise FileNotFoundError(2, "It has gone")
    with source, open(stored, "wb") as target:
        shutil.copyfileobj(source, target)
    bucket.delete([name], folder)


def _audit_again(cache: RegisteredCache) -> None:
    """Drop the stored audit, and those of the caches that came in the same archive, which cover the same files."""
    same = RegisteredCache.objects.filter(archive_root=cache.archive_root) if cache.archive_root else [cache]
    Audit.objects.filter(cache__in=same).delete()
    for each in same:
        audits.refresh_if_small(each)
