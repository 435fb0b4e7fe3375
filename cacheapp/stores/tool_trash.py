"""The trash of another tool's cache. Each batch is a small cache in that tool's own format.

Every method that changes it expects the caller to hold the cache's lock.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cacheapp.core.errors import NotFound, Unavailable, Unusable
from cacheapp.core.progress import Progress, is_cancelled, no_progress
from cacheapp.core.wording import counted
from cacheapp.formats import layout
from cacheapp.formats.interface import Editor, Format, MovableEntry, by_request
from cacheapp.stores.disk import Disk
from cacheapp.stores.tool_reader import ToolReader
from cacheapp.stores.trash import REPLACED, Batch, OnConflict, Restored, Trash, parse_batch_names
from cacheapp.system import writing


@dataclass(slots=True)
class MoveResult:
    done: list[MovableEntry] = field(default_factory=list)
    in_the_way: list[MovableEntry] = field(default_factory=list)
    """Left because the target holds another entry for the same request."""
    failures: list[str] = field(default_factory=list)
    """Why any others were left."""
    cancelled: bool = False


@dataclass(frozen=True, slots=True)
class ToolBatch(Batch):
    format: Format
    file_name: str
    """That of a cache that is one file, or else empty."""

    @property
    def folder(self) -> str:
        return f"{layout.tool_trash(self.format.name, self.file_name)}/{self.name}"

    @property
    def root(self) -> str:
        return os.path.join(self.medium.root, *self.folder.split("/"), *filter(None, [self.file_name]))

    @property
    def entries(self) -> int:
        with self.reader() as reader:
            return reader.count()

    @property
    def is_bare(self) -> bool:
        """Whether it has no finished file, as when a move failed or was killed before its first step."""
        names = (name for _, _, names in os.walk(os.path.join(self.medium.root, self.folder)) for name in names)
        return all(".tmp-" in name and name != self.file_name for name in names)

    def reader(self) -> ToolReader:
        return ToolReader(self.root, self.format)


class ToolTrash(Trash):
    _frees_in_part = False

    def __init__(self, folder: str, format: Format, file_name: str = "") -> None:
        """The trash of the cache that is `folder`, or that is the file `file_name` in it."""
        super().__init__(Disk(folder))
        assert format.editor is not None
        self._format, self._editor, self._file_name = format, format.editor, file_name
        self._root = os.path.join(folder, file_name) if file_name else folder
        self.folder = layout.tool_trash(format.name, file_name)

    def batches(self) -> list[Batch]:
        return [batch for batch in self._batches() if not batch.is_bare]

    def new_batch(self, reason: str) -> ToolBatch:
        return self._batch(datetime.now(UTC), reason)

    def prepare(self) -> None:
        """Undo what a killed change left half done, and make the folder that marks the cache as this tool's."""
        writing.make_folder(self._medium.root, *self.folder.split("/"))
        self._editor.recover(self._root)
        for batch in self._batches():
            if batch.is_bare:
                self._medium.delete_folder(batch.folder)
            else:
                self._editor.recover(batch.root)

    def move_in(self, source: str, slots: Sequence[MovableEntry], batch: ToolBatch, progress: Progress) -> MoveResult:
        if not slots:
            return MoveResult()
        writing.make_folder(self._medium.root, *batch.folder.split("/"))
        outcome = move(self._editor, source, batch.root, slots, progress, into_trash=True)
        if not outcome.done:
            self._drop_if_empty(batch)
        return outcome

    def restore(self, name: str | None, progress: Progress, on_conflict: OnConflict = lambda stored: None) -> Restored:
        batch = self.find(name)
        with batch.reader() as reader:
            slots = reader.select(None)
            failures = reader.unread()
        outcome = move(self._editor, batch.root, self._root, slots, progress, into_trash=False)
        if outcome.in_the_way and batch.reason != REPLACED:
            # These must not stand in the way of the next restore.
            with batch.reader() as reader:
                left = reader.select(None, {slot.request for slot in outcome.in_the_way})
            self.move_in(batch.root, left, self._batch(batch.time, REPLACED), no_progress)
        self._drop_if_empty(batch)
        restored = Restored(len(outcome.done), sorted({slot.key[:2] for slot in slots}), len(outcome.in_the_way))
        if failures := failures + outcome.failures:
            raise Unavailable(" ".join([restored.describe(), "The rest stay in the trash.", *failures[:3]]))
        return restored

    def delete_copies(self, keys: Collection[str], requests: Collection[str]) -> MoveResult:
        """Delete for good every copy of these keys, and of the entries that answer these requests."""
        total = MoveResult()
        for batch in self._batches():
            with batch.reader() as reader:
                slots = reader.select(keys, requests)
                total.failures += reader.unread()
            outcome = move(self._editor, batch.root, None, slots, no_progress, into_trash=False)
            total.done += outcome.done
            total.failures += outcome.failures
            if slots and not self._drop_if_empty(batch):
                total.failures += self._editor.scrub(batch.root)
        return total

    def empty(self) -> int:
        entries = self.count()
        self._medium.delete_folder(self.folder)
        writing.make_folder(self._medium.root, *self.folder.split("/"))
        return entries

    def _batch(self, time: datetime, reason: str) -> ToolBatch:
        return ToolBatch(self._medium, time, reason, self._format, self._file_name)

    def _batches(self) -> list[ToolBatch]:
        return [self._batch(*each) for each in parse_batch_names(self._medium.folders(self.folder))]

    def find(self, name: str | None) -> ToolBatch:
        """A kill can leave a batch with no entry, which is never the last removal."""
        for batch in sorted(self._batches(), key=lambda batch: batch.reason == REPLACED):
            if batch.name == name or (name is None and not self._drop_if_empty(batch)):
                return batch
        raise NotFound("The trash is empty." if name is None else f"The trash has no batch {name!r:.60}.")

    def _drop_if_empty(self, batch: ToolBatch) -> bool:
        """Delete a batch that is known to hold nothing, and say whether it was one."""
        if not batch.is_bare:
            with batch.reader() as reader:
                if reader.shards() or reader.problems:
                    return False
        self._medium.delete_folder(batch.folder)
        return True


def move(
    editor: Editor,
    source: str,
    target: str | None,
    slots: Sequence[MovableEntry],
    progress: Progress,
    *,
    into_trash: bool,
) -> MoveResult:
    """Move entries, or delete them if there is no target. A part that cannot be changed does not stop the others."""
    outcome, changed = MoveResult(), 0
    parts: dict[str, list[MovableEntry]] = defaultdict(list)
    for slot in slots:
        parts[editor.part(slot)].append(slot)
    for part in parts.values():
        for step in _steps(part, editor.at_once):
            if is_cancelled(progress, len(outcome.done) + len(outcome.in_the_way), len(slots)):
                outcome.cancelled = True
                break
            try:
                moved = editor.move(source, target, step, into_trash=into_trash)
            except Unusable as error:
                outcome.failures.append(str(error))
                break
            outcome.done += moved.done
            outcome.in_the_way += moved.in_the_way
            changed += len(step) - len(moved.done) - len(moved.in_the_way)
        if outcome.cancelled:
            break
    if changed:
        outcome.failures.append(f"Left {counted(changed)} that another program changed meanwhile. Try again.")
    return outcome


def _steps(slots: Sequence[MovableEntry], size: int) -> Iterator[list[MovableEntry]]:
    """The entries for one request stay in one step, so that a kill never leaves half of a reply."""
    step: list[MovableEntry] = []
    for group in by_request(slots):
        step += group
        if len(step) >= size:
            yield step
            step = []
    if step:
        yield step
