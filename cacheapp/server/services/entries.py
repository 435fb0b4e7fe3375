"""One entry as its file is now, for showing: usable or not, with its findings and its use."""

from collections.abc import Iterator
from dataclasses import dataclass

from cacheapp import files
from cacheapp.audit import inspection, recording
from cacheapp.audit.findings import Finding
from cacheapp.core.reply import Entry
from cacheapp.server.models import Cache
from cacheapp.server.services import steps
from cacheapp.stores import layout


@dataclass(frozen=True, slots=True)
class Examined:
    key: str
    entry: Entry | None
    size: int
    sha256: str | None
    findings: list[Finding]

    @property
    def usable(self) -> bool:
        return self.entry is not None and self.entry.reply.ok

    @property
    def reason(self) -> Finding | None:
        """Why a look-up treats the file as a miss."""
        if self.usable:
            return None
        return next((finding for finding in self.findings if finding.code == "failed"), self.findings[0])


def examine(cache: Cache, keys: list[str]) -> Iterator[Examined]:
    """Passes over keys that have no file."""
    recorded = steps.by_key(cache, keys)
    for key in keys:
        with files.explained(f"read {cache.path}"):
            status = files.status(layout.entry_path(cache.path, key)) if cache.store.holds(key) else None
        found = status and inspection.inspect(cache.path, key)
        if status and found:
            difference = found.entry and recording.differs(recorded.get(key, ()), found.entry)
            problems = [*found.problems, difference] if difference else found.problems
            findings = [Finding(code, layout.relative_path(key), key, message) for code, message in problems]
            yield Examined(key, found.entry, status.st_size, found.sha256, findings)
