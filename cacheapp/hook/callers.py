"""Says who makes a call, and for which test, epoch or cell.

A task or a thread is named by how it came to be: its parent's name, its function, and which of that function's it was.
That is the same in a rerun, though the order in which they reach the model is not.

LIBRARY INTERNALS: this reads pytest's frames and Inspect's active sample, and wraps `Pool._guarded_task_generation`
and `BaseProcess._bootstrap`. `tests/runs/test_samples.py` and `scripts/frameworks.py` fail when those change.
"""

from __future__ import annotations

import os
import sys
from _thread import _local, get_ident

from .patching import on_import, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PARENT_VARIABLE = "CACHEAPP_RUN_CALLER"
"""Holds the name that a process was given by the one that started it."""

_root, _first_test = os.environ.get(PARENT_VARIABLE, ""), os.environ.get("PYTEST_CURRENT_TEST")
_main_thread = get_ident()
_this_thread = _local()
_tasks: Any = None
_cell: tuple[str, str, str] | None = None
_is_installed = False


class Caller:
    """`place` holds the test, the shared fixture, the Inspect sample and the IPython cell that it works for."""

    def __init__(self, name: str, place: dict[str, Any]) -> None:
        self.name, self.place = name, place
        self._children: dict[str, int] = {}

    def child(self, function: Any) -> Caller:
        function = getattr(function, "func", function)
        label = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        number = self._children[label] = self._children.get(label, 0) + 1
        return Caller(_short(f"{self.name}/{label}#{number}"), self.place)


def install() -> None:
    global _is_installed
    if not _is_installed:
        _is_installed = True
        on_import("threading", _name_threads)
        on_import("concurrent.futures.thread", lambda module: _name_futures(module.ThreadPoolExecutor))
        on_import("concurrent.futures.process", lambda module: _name_futures(module.ProcessPoolExecutor))
        on_import("multiprocessing.process", _name_processes)
        on_import("multiprocessing.pool", _name_pool_tasks)
        on_import("asyncio.base_events", lambda module: _name_tasks(module.BaseEventLoop))
        on_import("uvloop", lambda module: _name_tasks(module.Loop))
        on_import("IPython.core.interactiveshell", _note_cells)


def start_over() -> dict[str, Any]:
    """Make the present caller a root, as at the start of a program. Returns its place."""
    place = current().place
    _become(Caller("", place))
    return place


def hints(outside: dict[str, Any]) -> dict[str, Any]:
    """What the run needs to know of the present call. `outside` is the place where the run itself began."""
    caller = current()
    place = {name: value for name, value in caller.place.items() if value != outside.get(name)}
    scope = [place[name] for name in ("test", "fixture") if place.get(name)][-1:]
    scope += [f"epoch {place['sample'][1]}"] if place.get("sample") else []
    told = {"caller": caller.name or "main", "scope": scope}
    # Each of xdist's workers collects the tests and sets the shared fixtures up, and all must get the same replies.
    if os.environ.get("PYTEST_XDIST_WORKER") and caller.place != outside and (place.get("fixture") or not scope):
        told["counter"] = str(os.getpid())
    if place.get("cell"):
        told["cell"], told["execution"] = place["cell"][1:]
    return told


def current() -> Caller:
    task = _current_task()
    caller = (_tasks.get(task) if task is not None and _tasks else None) or getattr(_this_thread, "caller", None)
    place = dict(caller.place) if caller else {}
    for read in (_test, _fixture, _sample, lambda: {"cell": _cell} if _cell else {}):
        try:
            place.update(read())
        except Exception:
            continue
    if caller is None or place != caller.place:
        # Within a test, a sample or a cell, names do not depend on what else the program ran.
        named = [place.get("test"), place.get("fixture"), place.get("sample"), (place.get("cell") or [None])[0]]
        is_inherited = _root and os.environ.get("PYTEST_CURRENT_TEST") == _first_test and not any(named[1:])
        _become(caller := Caller(_short(repr(named)) if any(named) and not is_inherited else _root, place))
    return caller


def _become(caller: Caller) -> None:
    task = _current_task()
    if task is not None and _tasks is not None:
        _tasks[task] = caller
    else:
        _this_thread.caller = caller


def _current_task() -> Any:
    asyncio: Any = sys.modules.get("asyncio")
    try:
        return asyncio.current_task()
    except (AttributeError, RuntimeError):
        return None


def _short(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _test() -> dict[str, Any]:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    # xdist adds a test's group to its id.
    if "@" in test.rpartition("::")[2].rpartition("]")[2]:
        test = test.rpartition("@")[0]
    return {"test": f"test {test}" if test else None}


def _fixture() -> dict[str, Any]:
    """The fixture that is being set up or torn down, if several tests share it."""
    frame = sys._current_frames().get(_main_thread) if "_pytest.fixtures" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name in ("execute", "finish") and frame.f_globals.get("__name__") == "_pytest.fixtures":
            fixture, request = frame.f_locals["self"], frame.f_locals["request"]
            if fixture.scope != "function":
                where = f" in {request.node.nodeid}" if request.node.nodeid else ""
                number = f"[{request.param_index}]" if request.param_index else ""
                return {"test": None, "fixture": f"fixture {fixture.argname}{number}{where}"}
        frame = frame.f_back
    return {"fixture": None}


def _sample() -> dict[str, Any]:
    module = sys.modules.get("inspect_ai.log._samples")
    active = module.sample_active() if module else None
    return {"sample": (f"{active.task} {active.sample.id}", active.epoch)} if active else {}


class _Named:
    """A function that runs as a given caller, also in another process."""

    def __init__(self, function: Any, caller: Caller) -> None:
        self.function, self.caller = function, caller

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        before, _this_thread.caller = getattr(_this_thread, "caller", None), self.caller
        try:
            return self.function(*arguments, **options)
        finally:
            _this_thread.caller = before


def _named(function: Any) -> _Named:
    return _Named(function, current().child(function))


def _name_futures(executor: Any) -> None:
    @wrap(executor, "submit")
    def submit(*arguments: Any, **options: Any) -> Any:
        original, pool, *rest = arguments
        return original(pool, *map(_named, rest[:1]), *rest[1:], **options)


def _name_pool_tasks(module: Any) -> None:
    @wrap(module.Pool, "apply_async")
    def apply_async(original: Any, pool: Any, func: Any, *arguments: Any, **options: Any) -> Any:
        return original(pool, _named(func), *arguments, **options)

    @wrap(module.Pool, "_guarded_task_generation")
    def tasks(original: Any, pool: Any, *arguments: Any) -> Any:
        parent = current().child(pool.map)
        made = original(pool, *arguments)
        return ((job, place, _Named(work, parent.child(work)), *rest) for job, place, work, *rest in made)


def _name_processes(module: Any) -> None:
    @wrap(module.BaseProcess, "start")
    def start(original: Any, process: Any) -> Any:
        caller = current().child(getattr(process, "_target", None) or type(process))
        process.cacheapp_caller = caller.name, caller.place
        return original(process)

    @wrap(module.BaseProcess, "_bootstrap")
    def bootstrap(original: Any, process: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(process, "cacheapp_caller"):
            _this_thread.caller = Caller(*process.cacheapp_caller)
        return original(process, *arguments, **options)


def _name_threads(module: Any) -> None:
    @wrap(module.Thread, "start")
    def start(original: Any, thread: Any) -> Any:
        run, caller = thread.run, current().child(getattr(thread, "_target", None) or type(thread))
        had_own = "run" in vars(thread)

        def run_as_caller() -> None:
            _this_thread.caller = caller
            if not had_own:
                del thread.run
            run()

        thread.run = run_as_caller
        return original(thread)


def _name_tasks(loop_class: Any) -> None:
    import weakref

    global _tasks
    _tasks = weakref.WeakKeyDictionary() if _tasks is None else _tasks

    @wrap(loop_class, "create_task")
    def create_task(original: Any, loop: Any, coro: Any, **options: Any) -> Any:
        caller = current().child(coro)
        task = original(loop, coro, **options)
        _tasks.setdefault(task, caller)
        return task


def _note_cells(module: Any) -> None:
    @wrap(module.InteractiveShell, "run_cell_async")
    async def run_cell(original: Any, shell: Any, raw_cell: str, *arguments: Any, **options: Any) -> Any:
        global _cell
        source, outer = _short(raw_cell), _cell
        # A notebook's editor gives each cell an id, which outlasts an edit and a restart.
        _cell = source, str(options.get("cell_id") or f"{os.getpid()} {source}"), os.urandom(8).hex()
        try:
            return await original(shell, raw_cell, *arguments, **options)
        finally:
            _cell = outer
