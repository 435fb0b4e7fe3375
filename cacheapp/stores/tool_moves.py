"""Moves another tool's entries a few at a time, with progress, and accounts for each one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cacheapp.core.errors import Unusable
from cacheapp.core.progress import Progress, is_cancelled
from cacheapp.core.wording import counted
from cacheapp.formats.records import Editor, Movable, by_request


@dataclass(slots=True)
class MoveResult:
    done: list[Movable] = field(default_factory=list)
    in_the_way: list[Movable] = field(default_factory=list)
    """Left because the target holds another entry for the same request."""
    failures: list[str] = field(default_factory=list)
    """Why any others were left."""
    cancelled: bool = False


def move(
    editor: Editor, source: str, target: str | None, slots: Sequence[Movable], progress: Progress, *, into_trash: bool
) -> MoveResult:
    """Move entries, or delete them if there is no target. A part that cannot be changed does not stop the others."""
    outcome, changed = MoveResult(), 0
    parts: dict[str, list[Movable]] = defaultdict(list)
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


def _steps(slots: Sequence[Movable], size: int) -> Iterator[list[Movable]]:
    """The entries for one request stay in one step, so that a kill never leaves half of a reply."""
    step: list[Movable] = []
    for group in by_request(slots):
        step += group
        if len(step) >= size:
            yield step
            step = []
    if step:
        yield step
