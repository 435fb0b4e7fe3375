"""Import, push and pull: finds what one cache lacks of another, and hands just that to the importer."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

from cacheapp.audit.drift import FrozenList
from cacheapp.core import secrets
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.keyset import KeySet
from cacheapp.core.progress import Progress, is_cancelled
from cacheapp.formats import layout, lookalikes
from cacheapp.runs.log import log_of
from cacheapp.runs.replies import reply_of
from cacheapp.stores import discovery, locations
from cacheapp.stores.base import Store
from cacheapp.stores.opener import Source, is_archive, open_source, open_store
from cacheapp.stores.reader import Stamps
from cacheapp.stores.writes import CONFLICT
from cacheapp.system.home import MemoFile
from cacheapp.transfer import export, offers
from cacheapp.transfer.importing import Imported, Importer
from cacheapp.transfer.offers import Skip
from cacheapp.transfer.selected import Selected

_KEYS_AT_ONCE = 5_000
_IS_SHA256 = re.compile("[0-9a-f]{64}").fullmatch

_Chunk = dict[str, Stamps]
"""Whole shards of the source."""


class _Plan(NamedTuple):
    missing: list[str]
    conflicts: list[str]
    agreed: int


class Sync:
    """It keeps no progress of its own. After a kill, what had arrived is simply no longer missing."""

    def __init__(self, source: Store, importer: Importer, *, remember: bool = True) -> None:
        """Without `remember`, nothing is kept to speed up the next copy from this source."""
        offers.require_native(source)
        what, self._importer, self._remember = importer.what, importer, remember
        self._source, self._target, self._what = source, importer.store, what
        self._agreed = SyncCache(source.location, self._target.location, prompts=what.prompts)
        self._ours = source.reader()
        self._expected: FrozenList | None = None
        # A run's other replies are versions, or lie in the source's fallback.
        firsts = {call.key: call for call in reversed(what.run.calls)} if what.run else {}
        self._elsewhere = [call for call in firsts.values() if what.run and call.ref not in what.run.current]
        self._keys = what.keys and sorted(set(what.keys) - {call.key for call in self._elsewhere})
        self._total = self._ours.count() if what.keys is None else len(what.keys)
        if not self._total and next(self._ours.all_keys(), None) is None and not log_of(source).headers(1):
            raise BadInput(f"{source.name} holds no entries.", "no-entries")

    def expect(self, digest: str, progress: Progress, published: Selected) -> None:
        """Refuse a source with another digest. Each entry's file is checked again when it arrives.

        `published` is what is copied, with its prompts. A digest may or may not cover the files of runs.
        """
        running, listed, done = hashlib.sha256(), FrozenList(), 0
        for chunk in self._chunks():
            for key, (sha256, *_) in sorted(self._ours.hashes(keys := _keys(chunk), replies=False).items()):
                if sha256 and _IS_SHA256(sha256):
                    running.update(layout.checksum_line(layout.relative_path(key), sha256))
                    listed.add(key, sha256)
            progress(done := done + len(keys), self._total)
        if (found := running.hexdigest()) != digest:
            running.update(b"" if published.run else b"".join(self._source.run_checksums()))
            whole = export.digest(self._source, published) if published.run else running.hexdigest()
            found = whole if whole == digest or published.run or self._source.list_covers_runs() else found
        if found != digest:
            raise BadInput(f"The digest is {found}, not the expected {digest}, so nothing was copied.", "changed")
        self._expected = listed

    def surplus(self, progress: Progress) -> tuple[KeySet, list[str]]:
        """The target's keys that the source lacks, and those under which it has another reply."""
        lacking, conflicts, done, theirs = KeySet(), list[str](), 0, self._target.reader()
        for chunk in self._chunks():
            held = {key: stamp for _, stamps in theirs.stamps_by_shard(list(chunk)) for key, stamp in stamps.items()}
            lacking.update(key for key in held if key not in chunk[key[:2]])
            conflicts += self._plan(chunk, held).conflicts
            progress(done := done + len(_keys(chunk)), self._total)
        return lacking, conflicts

    def copy(self, progress: Progress) -> Imported:
        """Copy what the target lacks, and then the records of runs. A conflict keeps what is there."""
        importer, result, theirs = self._importer, self._importer.result, self._target.reader()
        frozen = self._expected or FrozenList(self._source)
        result.skipped.extend(Skip(path, *problem) for path, problem in self._ours.problems.items())
        for chunk in self._chunks():
            held = theirs.stamps_of(keys := _keys(chunk))
            plan, stored = self._plan(chunk, held), set[str]()
            result.already_there += plan.agreed
            result.skipped.extend(Skip(layout.relative_path(key), *CONFLICT) for key in plan.conflicts)
            importer.on_stored = stored.add
            importer.add(offers.inspected(self._ours, plan.missing, frozen), progress, self._total)
            if is_cancelled(progress, result.done, self._total):
                return result
            if self._remember and self._what.keys is None and not importer.dry_run:
                held |= theirs.stamps_of([key for key in keys if key in stored])
                exceptions = set(plan.missing).difference(stored).union(plan.conflicts)
                for shard, stamps in chunk.items():
                    self._agreed.note(shard, stamps, held, exceptions & held.keys() & stamps.keys())
                self._agreed.save()
        others = filter(None, (reply_of(self._source, call) for call in self._elsewhere))
        importer.add(offers.reply_offer(held, frozen) for held in others)
        importer.add(offers.run_offers(self._source, frozen, self._target, self._what))
        return result

    def _chunks(self) -> Iterator[_Chunk]:
        chunk: _Chunk = {}
        for shard, stamps in self._listing():
            chunk[shard] = stamps
            if sum(map(len, chunk.values())) >= _KEYS_AT_ONCE:
                yield chunk
                chunk = {}
        yield chunk

    def _listing(self) -> Iterator[tuple[str, Stamps]]:
        if self._keys is None:
            return self._ours.stamps_by_shard()
        by_shard = groupby(sorted(self._ours.stamps_of(self._keys).items()), lambda item: item[0][:2])
        return ((shard, dict(items)) for shard, items in by_shard)

    def _plan(self, chunk: _Chunk, held: Stamps) -> _Plan:
        """What answers nothing on either side is offered, and so is either refused or takes the other's place."""
        keys = _keys(chunk)
        in_doubt = [key for shard, stamps in chunk.items() for key in self._agreed.in_doubt(shard, stamps, held)]
        ours, theirs = (each.hashes(in_doubt, replies=True) for each in (self._ours, self._target.reader()))
        missing, conflicts = {key for key in keys if key not in held}, []
        for key in (key for key in in_doubt if key not in missing):
            replies = [found.reply if (found := side.get(key)) else None for side in (ours, theirs)]
            if None in replies:
                missing.add(key)
            elif replies[0] != replies[1]:
                conflicts.append(key)
            elif self._what.prompts and not theirs[key].has_prompt:
                missing.update([key] if ours[key].has_prompt or key in self._what.recorded_prompts else ())
        return _Plan(sorted(missing), conflicts, len(keys) - len(missing) - len(conflicts))


def import_source(
    location: str, name: str, importer_for: Callable[[Source | None], Importer], progress: Progress
) -> Imported:
    """Copy in a cache, an archive or a file of JSON. `importer_for` is given the source, if that is a cache's files."""
    if locations.is_server(location):
        return Sync(open_store(location, "look_up"), importer_for(None)).copy(progress)
    place = locations.resolve(location)
    if os.path.isfile(place) and not (is_archive(place) or discovery.at(discovery.whole_of(place))):
        lookalikes.refuse(place, name)
        return _import_lines(offers.from_json(place, name), name, importer_for(None), progress)
    with open_source(location, name) as source:
        refused = (Skip(secrets.mask(one.path), one.code, one.message) for one in source.refused)
        if os.path.isfile(place) and not source.caches and (packed := offers.json_files(source.top)):
            named = ((path, secrets.mask(os.path.relpath(path, source.top))) for path in packed)
            inside = (offers.from_json(path, f"{each} in {name}", f"{each}, ") for path, each in named)
            return _import_lines(chain(refused, *inside), name, importer_for(None), progress)
        (importer := importer_for(source)).result.skipped.extend(refused)
        return Sync(source.only_cache(), importer, remember=not os.path.isfile(place)).copy(progress)


def _import_lines(lines: Iterable[offers.Offer], name: str, importer: Importer, progress: Progress) -> Imported:
    importer.add(lines, progress)
    if not (importer.result.done or is_cancelled(progress, 0, 0)):
        raise BadInput(f"{name} holds no entries.", "no-entries")
    return importer.result


def _keys(chunk: _Chunk) -> list[str]:
    return [key for stamps in chunk.values() for key in sorted(stamps)]


class SyncCache:
    """Remembers which entries two caches agreed on, so that the next copy reads none of them.

    For each shard it has a hash of both sides' stamps, and the keys that did not agree. Losing it only costs time.
    """

    def __init__(self, source: str, target: str, *, prompts: bool) -> None:
        self._file = MemoFile("sync", [source, target, prompts])
        self._shards = dict(self._file.read().mapping)

    def in_doubt(self, shard: str, ours: Stamps, theirs: Stamps) -> list[str]:
        """Of a shard's keys that both sides have, those whose replies must be compared."""
        common, known = sorted(ours.keys() & theirs.keys()), Node(self._shards.get(shard))
        if known["stamps"].text != _hash(common, ours, theirs):
            return common
        return sorted({each.text for each in known["except"]}.intersection(common))

    def note(self, shard: str, ours: Stamps, theirs: Stamps, exceptions: Iterable[str]) -> None:
        stamps = _hash(sorted(ours.keys() & theirs.keys()), ours, theirs)
        self._shards[shard] = {"stamps": stamps, "except": sorted(exceptions)}

    def save(self) -> None:
        self._file.write(self._shards)


def _hash(keys: list[str], ours: Stamps, theirs: Stamps) -> str:
    return hashlib.sha256(repr([(key, ours[key], theirs[key]) for key in keys]).encode()).hexdigest()[:32]
