"""Runs an audit: every entry, what lies beside the entries, the frozen list and a recording."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, NamedTuple

from cacheapp.audit import inspection, recording, run_records, surroundings
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import KINDS, NOTE, Finding, Findings
from cacheapp.audit.inspection import Inspection
from cacheapp.audit.recording import Coverage, Step, StepMatcher
from cacheapp.audit.report import Contents, Report
from cacheapp.core import keys, secrets, wording
from cacheapp.core.errors import BadInput
from cacheapp.core.progress import Progress, no_progress
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr, layout
from cacheapp.formats.registry import FORMATS, KNOWN
from cacheapp.runs.doubts import is_router
from cacheapp.stores.base import Store
from cacheapp.stores.opener import Source
from cacheapp.stores.reader import Pending, Reader, batches
from cacheapp.system.parallel import parallel_map

_MOST_CLASSES = 200
_HOOK_ENTRIES, _HOOK_TEXT = 5_000, 12_000
"""How many entries may wait for a hook, and how many characters each may have on average."""
_NO_SIGN_OF_A_CACHE = {code for code, kind in KINDS.items() if kind.severity == NOTE} | {"startup-file", "secret"}


class EntryHook(NamedTuple):
    """Other work on each entry, which the audit's reading serves too."""

    compute: Callable[[Inspection], Any]
    """Runs in a worker process. It is left out for some entries where they are very large."""
    collect: Callable[[list[Any]], None]


@dataclass(frozen=True, slots=True)
class _Batch:
    shard: str
    entries: list[Pending]
    steps: dict[str, list[Step]]
    match_text: bool
    also: Callable[[Inspection], Any] | None


@dataclass(slots=True)
class _Checked:
    """What one job found."""

    shard: str
    contents: Contents = field(default_factory=Contents)
    findings: list[Finding] = field(default_factory=list)
    checksums: dict[str, str | None] = field(default_factory=dict)
    oversized: list[str] = field(default_factory=list)
    classes: set[str] | None = None
    vouched: int = 0
    text_matches: list[str] = field(default_factory=list)
    also_made: list[Any] = field(default_factory=list)


def audit(
    source: Source,
    *,
    expect: str | None = None,
    steps: list[Step] | None = None,
    progress: Progress = no_progress,
    hook: EntryHook | None = None,
) -> Report:
    """Audit every cache in a source. Raises `BadInput` where it holds no entries: that is never clean."""
    if expect and len(source.caches) > 1:
        raise BadInput(f"{source.name} holds {len(source.caches)} caches, and a digest belongs to one.")
    alone, digest, found, links = len(source.caches) == 1, None, Findings(), set[int]()
    with ExitStack() as stack:
        readers = [stack.enter_context(cache.reader()) for cache in source.caches]
        places = [_relative(reader.folder, source.top) for reader in readers]
        refused = (Finding(code, path, None, message) for code, path, message in source.refused)
        for one in chain(refused, surroundings.check(source.top, [*source.caches, *source.passed_over])):
            one = one._replace(path=_from_cache(one.path, places[0])) if alone else one
            links.update([hash(one.path)] * (one.code == "symlink"))
            found.add(_masked(one))
        auditor = _Auditor(steps, sum(map(_count_entries, readers)), progress, hook)
        for cache, reader, place in zip(source.caches, readers, places, strict=True):
            for one in auditor.check(cache, reader):
                if not (alone or place == "."):
                    one = one._replace(path=posixpath.join(place, one.path or "").rstrip("/"))
                if one.key or hash(one.path) not in links:
                    found.add(_masked(one))
            digest = auditor.digest

    for one in _mixed_snapshots(auditor.contents):
        found.add(_masked(one))
    # Links in place of entries, or a frozen list whose files have all gone, are worth a verdict.
    if not auditor.contents.entries and found.counts().keys() <= _NO_SIGN_OF_A_CACHE:
        advice = "" if source.caches else f" {KNOWN}"
        raise BadInput(f"{source.name} holds no entries, so there is nothing to audit.{advice}", "no-entries")
    if expect and expect not in (auditor.entries_digest, auditor.whole_digest):
        found.add(Finding("drift", None, None, f"The digest is {digest}, not the expected {expect}."))
    elif expect:
        digest = expect
    formats = list(dict.fromkeys(cache.format.name for cache in source.caches)) or [harnessr.FORMAT.name]
    return Report(
        digest=digest if alone else None,
        contents=auditor.contents,
        findings=found,
        frozen=alone and source.caches[0].frozen,
        caches=[_clean(_relative(cache.location, source.top)) for cache in source.caches],
        recording=auditor.coverage(),
        leaves_out_runs=alone and digest != auditor.whole_digest,
        format=formats[0] if len(formats) == 1 else "mixed",
    )


class _Auditor:
    def __init__(self, steps: list[Step] | None, total: int, progress: Progress, hook: EntryHook | None) -> None:
        self.contents, self.digest = Contents(), ""
        self.entries_digest = self.whole_digest = ""
        """Without and with the files of runs. `digest` is the second only where a frozen list covers those."""
        self._steps, self._total, self._progress, self._rider = steps, total, progress, hook
        self._vouched: Counter[str] = Counter()

    def check(self, store: Store, reader: Reader) -> Iterator[Finding]:
        """One cache's findings. After the last, `digest` is that cache's."""
        frozen, digest = FrozenList(store) if store.format.is_native else None, hashlib.sha256()
        matcher = StepMatcher(self._steps or [], reader.holds)
        classes: set[str] | None = None
        # The workers go on while a hook works through a few thousand entries.
        ahead = min(64, _HOOK_ENTRIES * len(layout.SHARDS) // max(1, self._total)) if self._rider else 0
        work = _batches(reader, matcher, self._rider)
        with closing(parallel_map(_check, work, entries=self._total, ahead=ahead)) as results:
            for shard, parts in groupby(results, lambda part: part.shard):
                checksums: dict[str, str | None] = {}
                for part in parts:
                    self._count(part, matcher)
                    yield from part.findings
                    checksums |= part.checksums
                    checksums |= {key: reader.file_sha256(layout.relative_path(key)) for key in part.oversized}
                    if part.classes is not None:
                        classes = set(sorted(part.classes.union(classes or ()))[:_MOST_CLASSES])
                yield from frozen.compare(shard, checksums) if frozen else []
                for key, sha256 in checksums.items():
                    digest.update(layout.checksum_line(layout.relative_path(key), sha256) if sha256 else b"")
        if not frozen:
            self.digest = self.entries_digest = self.whole_digest = reader.digest()
            yield from _about_container(reader, classes)
            return
        self.entries_digest, run_lines = digest.hexdigest(), store.run_checksums()
        digest.update(b"".join(run_lines))
        self.whole_digest = digest.hexdigest()
        self.digest = self.whole_digest if frozen.run_files else self.entries_digest
        if store.medium:
            yield from chain(run_records.check(store.medium), run_records.check_versions(store.medium))
        yield from chain(frozen.problems, frozen.remaining(), frozen.compare_runs(run_lines))

    def coverage(self) -> Coverage | None:
        if self._steps is None:
            return None
        vouched = self._vouched.total()
        return Coverage(len(self._steps), vouched, self._vouched["text"], self.contents.entries - vouched)

    def _count(self, part: _Checked, matcher: StepMatcher) -> None:
        self.contents.add(part.contents)
        if self._rider:
            self._rider.collect(part.also_made)
        self._vouched.update(key=part.vouched, text=sum(map(matcher.claims, part.text_matches)))
        self._progress(self.contents.entries, self._total)


def _mixed_snapshots(contents: Contents) -> Iterator[Finding]:
    for model, pairs in groupby(sorted(contents.served), lambda pair: pair[0]):
        named = [f"{served} ({wording.counted(contents.served[model, served])})" for _, served in pairs]
        if len(named) > 1 and not is_router(model):
            yield Finding("mixed-snapshots", None, None, f"{model} was answered by {' and '.join(named[:10])}.")


def _about_container(reader: Reader, classes: set[str] | None) -> Iterator[Finding]:
    yield from (Finding(code, path, None, message) for path, (code, message) in reader.problems.items())
    if reader.unfinished and not reader.problems:
        yield Finding(
            "uninspectable", None, None, "The cache changed while it was read. Stop its tool, and audit again."
        )
    if classes is not None:
        names = ", ".join(sorted({name.rpartition(".")[2] for name in classes}))
        yield Finding("pickle", None, None, f"Its pickles name {names}." if names else "Its pickles name no class.")


def _batches(reader: Reader, matcher: StepMatcher, hook: EntryHook | None) -> Iterator[_Batch]:
    for shard in reader.shards():
        steps = {key: each for key, each in matcher.by_key.items() if key.startswith(shard)}
        for batch in batches(reader.pending(_listed_keys(reader, shard))):
            yield _Batch(shard, batch, steps, matcher.needs_text, hook.compute if hook else None)


def _check(batch: _Batch) -> _Checked:
    part, room = _Checked(batch.shard), _HOOK_TEXT * len(batch.entries)
    for found in inspection.inspect_all(batch.entries):
        stored, key, entry, problems = found.stored, found.key, found.entry, found.problems
        if batch.also and (room := room - _text_length(entry)) > 0:
            part.also_made.append(batch.also(found))
        part.contents.entries += 1
        part.contents.legacy += keys.is_legacy(key)
        part.contents.bytes += stored.size
        if FORMATS[stored.format].is_native:
            part.checksums[key] = stored.sha256
            if stored.problem and stored.problem[0] == "too-large":
                part.oversized.append(key)
        if found.classes is not None:
            part.classes = (part.classes or set()) | found.classes
        if entry is not None:
            part.contents.count(entry)
            if key in batch.steps:
                difference = recording.differs(batch.steps[key], entry)
                problems += [difference] if difference else []
                part.vouched += difference is None and entry.reply.ok
            elif batch.match_text and entry.reply.ok:
                part.text_matches.append(recording.text_match(entry.reply.model, entry.reply.text))
        part.findings += [Finding(code, stored.path, key, message) for code, message in problems]
    return part


def _text_length(entry: Entry | None) -> int:
    return entry.length - len(entry.reply.raw.body if entry.reply.raw else "") if entry else 0


def _listed_keys(reader: Reader, shard: str) -> list[str]:
    """A shard that cannot be listed is reported with the cache's surroundings."""
    try:
        return reader.keys(shard)
    except PermissionError:
        return []


def _count_entries(reader: Reader) -> int:
    return sum(len(_listed_keys(reader, shard)) for shard in reader.shards())


def _relative(path: str, top: str) -> str:
    return "." if len(path) <= len(top) else path[len(top) :].lstrip(f"/{os.sep}").replace(os.sep, "/")


def _from_cache(path: str | None, place: str) -> str | None:
    """A path from the archive's root, as seen from the one cache in it."""
    if path is None or place == "." or path.startswith("/") or ".." in path.split("/"):
        return path
    return posixpath.relpath(f"/{path}", f"/{place}")


def _masked(finding: Finding) -> Finding:
    """A file's name is a stranger's text too, and a message may quote one."""
    if finding.code == "legacy-key":
        return finding
    return finding._replace(path=finding.path and _clean(finding.path), message=_clean(finding.message))


def _clean(text: str) -> str:
    return secrets.mask(text).encode("utf-8", "backslashreplace").decode()
