"""Runs as `sitecustomize` in every Python under `cacheapp run`, and closes two gaps.

aiohttp ignores the proxy variables, and a program may name certifi's roots itself. The program's Python may be old and
may lack cacheapp, so this uses only the standard library.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _patch_aiohttp(aiohttp: Any) -> None:
    import functools
    import inspect

    original = aiohttp.ClientSession.__init__
    takes_proxy = "proxy" in inspect.signature(original).parameters

    @functools.wraps(original)
    def with_proxy(self: Any, *arguments: Any, **options: Any) -> None:
        connector, proxy = options.get("connector"), os.environ.get("CACHEAPP_RUN_PROXY")
        if proxy and (connector is None or isinstance(connector, aiohttp.TCPConnector)):
            # `trust_env` would also add passwords from .netrc, so it is only for versions that have nothing better.
            options.update({"proxy": options.get("proxy") or proxy} if takes_proxy else {"trust_env": True})
        original(self, *arguments, **options)

    aiohttp.ClientSession.__init__ = with_proxy


def _patch_certifi(certifi: Any) -> None:
    bundle = os.environ.get("REQUESTS_CA_BUNDLE", "")
    if os.path.isfile(bundle):
        certifi.where = lambda: bundle


class _Finder:
    """Patches a module once it has been imported."""

    def __init__(self) -> None:
        self._patches = {"aiohttp": _patch_aiohttp, "certifi": _patch_certifi}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._patches:
            return None
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and type(each).__name__ != "_Finder")
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self._patches[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _run_the_users_own() -> None:
    """Step aside for the `sitecustomize` that this one hides."""
    here, own = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_users_own()
