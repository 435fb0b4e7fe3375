"""What can be wrong with the records of a cache's runs and their earlier versions, which travel with it."""

from collections.abc import Iterator

from cacheapp.audit import inspection, rules
from cacheapp.audit.findings import KINDS, NOTE, Finding
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.formats import layout
from cacheapp.formats.interface import Problem
from cacheapp.runs.log.on_medium import MAX_RECORD_BYTES
from cacheapp.runs.record import RunHeader
from cacheapp.stores.medium import Medium
from cacheapp.stores.versions import Versions


def check(medium: Medium) -> Iterator[Finding]:
    for name, info in sorted(medium.files(layout.RUNS).items()):
        path, problems = f"{layout.RUNS}/{name}", dict[str, str]()
        try:
            for code, message in () if info.is_folder else _problems(medium, path):
                problems.setdefault(code, message)
        except Unusable as error:
            # A link is reported with the cache's surroundings.
            problems |= {} if error.code == "symlink" else {error.code: str(error)}
        yield from (
            Finding(code, path, None, f"{message} It is in a run's record.") for code, message in problems.items()
        )


def check_versions(medium: Medium) -> Iterator[Finding]:
    """A replay serves these, so they are held to the rules for entries."""
    for record in Versions(medium).read_all():
        for code, message in inspection.inspect(record).problems:
            if KINDS[code].severity != NOTE and code != "symlink":
                yield Finding(code, record.path, None, f"{message} It is in an earlier version that a run got.")


def _problems(medium: Medium, path: str) -> Iterator[Problem]:
    if file := medium.open(path, MAX_RECORD_BYTES):
        with file:
            while block := file.read(MIB) + file.readline(MAX_BYTES):
                yield from rules.check_text(jsontext.unescape(block.decode(errors="replace")))
    if path.endswith(".json"):
        try:
            RunHeader.from_json(
                path[len(layout.RUNS) + 1 : -len(".json")], jsontext.parse(medium.read(path, MIB) or b"")
            )
        except BadInput:
            yield "stray-file", "It is not a run's header, so that run is not listed."
