"""What a cache's log of runs offers, wherever it is kept."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.formats import layout
from cacheapp.runs.record import RunCall, RunHeader, RunRecord

History = Callable[[str], Sequence[RunCall]]
"""Gives the calls that the latest runs made with a key, newest first."""


class RunLog(ABC):
    """Failures are `CacheappError`."""

    is_on_disk = False
    """Whether adding one call costs next to nothing."""

    @abstractmethod
    def headers(self, most: int | None = None) -> list[RunHeader]:
        """Every run, or only so many, newest first."""

    def stored_headers(self, most: int | None = None) -> list[RunHeader]:
        """As `headers`, but a run that has not ended need not be added up, so no call is read."""
        return self.headers(most)

    @abstractmethod
    def get(self, run_id: str) -> RunHeader | None: ...

    @abstractmethod
    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        """With `requests`, the calls have what may hold the text of prompts: their requests and their causes."""

    @abstractmethod
    def save_header(self, header: RunHeader) -> None: ...

    @abstractmethod
    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        """Add calls. Of one that is added twice, the last is read."""

    def keep_open(self, run_id: str) -> None:  # noqa: B027
        """Expect many calls for this run, until `close`."""

    def close(self) -> None:  # noqa: B027
        """Undo `keep_open`."""

    def finish(self, record: RunRecord) -> None:
        """Save the end of a run whose calls have all been added."""
        self.save_header(record.header)

    def save_causes(self, run_id: str, calls: Sequence[RunCall]) -> None:  # noqa: B027
        """Keep why these calls missed, so that it is told the same way for good. A server finds that out itself."""

    def history(self, other_than: str) -> History:
        """Looks up the calls of all runs but one."""
        return lambda key: ()

    def why_incomplete(self) -> str | None:
        """Says so if `headers` leaves runs out."""
        return None

    def find_record(self, reference: str | None, *, requests: bool = False, complete: bool = False) -> RunRecord:
        """The run with this id or name. With `complete`, a name is refused if its latest run stopped short."""
        header = self.find_complete(reference) if complete and reference else self.find(reference)
        return self.read(header, requests=requests)

    def find(self, reference: str | None) -> RunHeader:
        """The run with this id, else the latest of this name. With no reference, the latest of all."""
        if reference and re.fullmatch(layout.RUN_ID_PATTERN, reference) and (found := self.get(reference)):
            return found
        for header in self.headers():
            if reference in (None, header.name):
                return header
        if reference is None:
            raise NotFound("The cache has no record of a run. `cacheapp run` leaves one, unless it is offline.")
        raise NotFound(f"There is no run with the id or name {reference!r:.80}. See `cacheapp runs`.")

    def find_complete(self, reference: str) -> RunHeader:
        """As `find`, for work that goes by all that a program asks. A run that stopped short must be named by id."""
        header = self.find(reference)
        if reference != header.id and (problem := _why_short(header)):
            good = next((each for each in self.headers() if each.name == reference and not _why_short(each)), None)
            other = f" The latest that succeeded is {good.id}." if good else ""
            way = (
                "Wait for its end."
                if header.state == "running"
                else f"To use it all the same, give its id, {header.id}."
            )
            raise BadInput(
                f"The latest run named {reference} {problem}, so it may not have made all its calls. {way}{other}"
            )
        return header


def _why_short(header: RunHeader) -> str | None:
    """A program that catches its errors, or skips its tests, exits with 0."""
    return header.why_incomplete or (None if header.totals.hits or header.totals.misses else "got no reply")


class NoRuns(RunLog):
    """The log of a cache that keeps no records: one in memory, or another tool's."""

    def headers(self, most: int | None = None) -> list[RunHeader]:
        return []

    def get(self, run_id: str) -> RunHeader | None:
        return None

    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        return RunRecord(header, [])

    def save_header(self, header: RunHeader) -> None:
        """Keep nothing."""

    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        """Keep nothing."""
