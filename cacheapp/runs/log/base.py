"""What a cache's log of runs offers, wherever it is kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cacheapp.core.errors import NotFound
from cacheapp.runs.record import RunCall, RunHeader, RunRecord


class RunLog(ABC):
    """Failures are `CacheappError`."""

    is_on_disk = False
    """Whether adding one call costs next to nothing."""

    @abstractmethod
    def headers(self, most: int | None = None) -> list[RunHeader]:
        """Every run, or only so many, newest first."""

    @abstractmethod
    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord: ...

    @abstractmethod
    def save_header(self, header: RunHeader) -> None: ...

    @abstractmethod
    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        """Add calls. One that is added twice is read once."""

    def finish(self, record: RunRecord) -> None:
        """Save the end of a run whose calls have all been added."""
        self.save_header(record.header)

    @abstractmethod
    def get(self, run_id: str) -> RunHeader | None: ...

    def why_incomplete(self) -> str | None:
        """Says so if `headers` leaves runs out."""
        return None

    def find(self, reference: str | None) -> RunHeader:
        return choose(self.headers(), reference)


def choose(headers: Sequence[RunHeader], reference: str | None) -> RunHeader:
    """The run with this id, else the latest of this name. With no reference, the latest of all."""
    for header in [*(each for each in headers if each.id == reference), *headers]:
        if reference in (None, header.id, header.name):
            return header
    if reference is None:
        raise NotFound("The cache has no record of a run. `cacheapp run` leaves one, unless it is offline.")
    raise NotFound(f"There is no run with the id or name {reference!r:.80}. See `cacheapp runs`.")
