"""A list that moves to a temporary file as it grows, for results that may run to millions."""

import json
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Generic, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])
_IN_MEMORY = 2_000


class Spool(Generic[T]):
    """Holds named tuples of JSON values, in the order in which they were added."""

    def __init__(self, make: Callable[..., T], items: Iterable[T] = ()) -> None:
        self._make = make
        self._recent: list[T] = []
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []
        self.extend(items)

    def append(self, item: T) -> None:
        self._recent.append(item)
        if len(self._recent) == _IN_MEMORY:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._offsets.append(self._file.seek(0, 2))
            self._file.write(json.dumps(self._recent).encode() + b"\n")
            self._recent = []

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._offsets) * _IN_MEMORY + len(self._recent)

    def __iter__(self) -> Iterator[T]:
        for offset in self._offsets:
            assert self._file is not None
            self._file.seek(offset)
            yield from (self._make(*fields) for fields in json.loads(self._file.readline()))
        yield from self._recent
