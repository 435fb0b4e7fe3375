"""Runs an audit: every entry, what lies beside the entries, the frozen list and a recording."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace

from cacheapp import files
from cacheapp.audit import inspection, recording, secrets, surroundings
from cacheapp.audit.drift import FrozenList
from cacheapp.audit.findings import KINDS, Finding
from cacheapp.audit.inspection import Progress, no_progress
from cacheapp.audit.recording import Coverage, Step, Witness
from cacheapp.audit.report import Contents, Report
from cacheapp.audit.sources import Source
from cacheapp.core import keys
from cacheapp.core.errors import BadInput
from cacheapp.stores import layout, sums

_ORDER = {code: position for position, code in enumerate(KINDS)}


@dataclass(frozen=True, slots=True)
class _Job:
    root: str
    shard: str
    steps: dict[str, list[Step]]
    match_text: bool


@dataclass(slots=True)
class _Shard:
    name: str
    contents: Contents = field(default_factory=Contents)
    findings: list[Finding] = field(default_factory=list)
    checksums: dict[str, str | None] = field(default_factory=dict)
    vouched: int = 0
    text_matches: list[str] = field(default_factory=list)


def audit(
    source: Source, *, expect: str | None = None, steps: list[Step] | None = None, progress: Progress = no_progress
) -> Report:
    """Raises `BadInput` where there is nothing to audit: a place with no entries is never clean."""
    if expect and len(source.caches) > 1:
        raise BadInput(f"{source.name} holds {len(source.caches)} caches, and a digest belongs to one.")
    run = _Run(steps, sum(map(_count_entries, source.caches)), progress)
    found = [*source.refused, *surroundings.check(source.top, [*source.caches, *source.passed_over])]
    places = [os.path.relpath(root, source.top).replace(os.sep, "/") for root in source.caches]
    digest = None
    if len(places) == 1:
        found = [replace(one, path=_from_cache(one.path, places[0])) for one in found]
    for root, place in zip(source.caches, places, strict=True):
        digest, inside = run.check(root)
        prefix = f"{place}/" if len(places) > 1 and place != "." else ""
        found += [replace(one, path=f"{prefix}{one.path}") for one in inside] if prefix else inside
    # Links in place of entries, or a frozen list whose files have all gone, are worth a verdict.
    if not run.contents.entries and not any(one.code in ("symlink", "uninspectable", "drift") for one in found):
        raise BadInput(f"{source.name} holds no entries, so there is nothing to audit.", "no-entries")
    if expect and expect != digest:
        found.append(Finding("drift", None, None, f"The digest is {digest}, not the expected {expect}."))
    return Report(
        digest=digest if len(places) == 1 else None,
        contents=run.contents,
        findings=sorted(map(_masked, found), key=lambda one: (_ORDER[one.code], one.path or "")),
        frozen=len(places) == 1 and sums.is_frozen(source.caches[0]),
        caches=[_clean(place) for place in places],
        recording=run.coverage(),
    )


class _Run:
    def __init__(self, steps: list[Step] | None, total: int, progress: Progress) -> None:
        self.contents = Contents()
        self._steps, self._total, self._progress = steps, total, progress
        self._vouched: Counter[str] = Counter()

    def check(self, root: str) -> tuple[str, list[Finding]]:
        """One cache's digest and findings."""
        frozen, digest = FrozenList(root), hashlib.sha256()
        found = list(frozen.problems)
        witness = Witness(self._steps or [], lambda key: os.path.lexists(layout.entry_path(root, key)))
        with closing(inspection.spread(_check_shard, _jobs(root, witness), entries=self._total)) as shards:
            for shard in shards:
                self.contents.add(shard.contents)
                found += [*shard.findings, *frozen.compare(shard.name, shard.checksums)]
                digest.update(b"".join(sums.line(key, sha256) for key, sha256 in shard.checksums.items() if sha256))
                self._vouched.update(key=shard.vouched, text=sum(map(witness.claims, shard.text_matches)))
                self._progress(self.contents.entries, self._total)
        return digest.hexdigest(), [*found, *frozen.remaining()]

    def coverage(self) -> Coverage | None:
        if self._steps is None:
            return None
        vouched = self._vouched.total()
        return Coverage(len(self._steps), vouched, self._vouched["text"], self.contents.entries - vouched)


def _jobs(root: str, witness: Witness) -> Iterable[_Job]:
    for shard in layout.shards(root):
        steps = {key: each for key, each in witness.by_key.items() if key.startswith(shard)}
        yield _Job(root, shard, steps, witness.needs_text)


def _check_shard(job: _Job) -> _Shard:
    shard = _Shard(job.shard)
    for found in inspection.inspect_all(job.root, _listed_keys(job.root, job.shard)):
        key, entry, problems = found.key, found.entry, found.problems
        path = layout.entry_path(job.root, key)
        shard.contents.entries += 1
        shard.contents.legacy += keys.is_legacy(key)
        if found.data is not None:
            shard.contents.bytes += len(found.data)
            shard.checksums[key] = found.sha256
        else:
            shard.contents.bytes += status.st_size if (status := files.status(path)) else 0
            shard.checksums[key] = sums.file_sha256(path) if problems[0][0] == "too-large" else None
        if entry is not None:
            shard.contents.count(entry)
            if key in job.steps:
                difference = recording.differs(job.steps[key], entry)
                problems += [difference] if difference else []
                shard.vouched += difference is None and entry.reply.ok
            elif job.match_text and entry.reply.ok:
                shard.text_matches.append(recording.text_match(entry.reply.model, entry.reply.text))
        shard.findings += [Finding(code, layout.relative_path(key), key, message) for code, message in problems]
    return shard


def _listed_keys(root: str, shard: str) -> list[str]:
    """A shard that cannot be listed is reported with the cache's surroundings."""
    try:
        return layout.shard_keys(root, shard)
    except PermissionError:
        return []


def _count_entries(root: str) -> int:
    return sum(len(_listed_keys(root, shard)) for shard in layout.shards(root))


def _from_cache(path: str | None, place: str) -> str | None:
    """A path from the archive's root, as seen from the one cache in it."""
    if path is None or place == "." or path.startswith("/") or ".." in path.split("/"):
        return path
    return posixpath.relpath(f"/{path}", f"/{place}")


def _masked(finding: Finding) -> Finding:
    """A file's name is a stranger's text too, and a message may quote one."""
    if finding.code == "legacy-key":
        return finding
    return replace(finding, path=finding.path and _clean(finding.path), message=_clean(finding.message))


def _clean(text: str) -> str:
    return secrets.mask(text).encode("utf-8", "backslashreplace").decode()
