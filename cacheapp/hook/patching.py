"""Patches a module when the program imports it, so that start-up imports nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_patches: dict[str, list[Callable[[Any], None]]] = {}
failed: set[str] = set()
"""The packages that could not be patched, as when a new version has changed."""


def on_import(name: str, patch: Callable[[Any], None]) -> None:
    if not _patches:
        sys.meta_path.insert(0, _Finder())
    _patches.setdefault(name, []).append(patch)
    if name in sys.modules:
        _apply(patch, sys.modules[name])


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates `replacement(original, *arguments)`, which then stands for a method or a function."""
    import functools

    original = getattr(owner, name)

    def replace(replacement: Callable[..., Any]) -> None:
        def patched(*arguments: Any, **options: Any) -> Any:
            return replacement(original, *arguments, **options)

        async def patched_async(*arguments: Any, **options: Any) -> Any:
            return await replacement(original, *arguments, **options)

        is_coroutine = replacement.__code__.co_flags & 0x80
        setattr(owner, name, functools.wraps(original)(patched_async if is_coroutine else patched))

    return replace


def _apply(patch: Callable[[Any], None], module: Any) -> None:
    try:
        patch(module)
    except Exception:
        failed.add(module.__name__.partition(".")[0])


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Another finder of this kind may ask all the others in its turn.
        if name not in _patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            others = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                for patch in _patches[name] if module.__name__ == name else ():
                    _apply(patch, module)

            spec.loader.exec_module = execute_and_patch
        return spec
