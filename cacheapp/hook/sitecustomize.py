"""Python imports this at start-up under `cacheapp run`. It installs the hook, then loads the user's own."""

import os
import sys


def _install() -> None:
    try:
        package = __import__("_cacheapp_hook", fromlist=["callers", "children", "clients", "patching"])
        package.callers.install()
        package.clients.install()
        package.patching.on_import("subprocess", package.children.patch_subprocess)
    except Exception:
        return  # The program then goes by the proxy variables, as one in another language does.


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
    _install()
    _run_the_users_own()
