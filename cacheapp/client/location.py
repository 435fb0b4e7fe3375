"""Opens the store that a location names: a server's URL, a bucket, a directory, or nothing for a temporary one."""

import os
import re
from contextlib import suppress

from cacheapp.core.errors import BadInput
from cacheapp.formats import harnessr
from cacheapp.stores import layout
from cacheapp.stores.base import Store
from cacheapp.stores.directory import DirectoryStore

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://").match
_HOST_AND_PORT = re.compile(r"[\w.-]{2,}:\d+/").match


def open_store(location: Location, token: str | None, fallback: Location | None) -> tuple[Store, str]:
    """The store, and its location as it is shown to people."""
    scheme = _SCHEME(location.strip()) if isinstance(location, str) else None
    if scheme is None or scheme[1].lower() == "s3":
        if isinstance(location, str) and _HOST_AND_PORT(location):
            raise BadInput(f"{location} looks like a server's address. Put http:// or https:// in front of it.")
        root = layout.resolve(location)
        second = None if fallback is None else layout.resolve(fallback)
        for path in filter(None, (root, second)):
            layout.check_place(path)
        _refuse_another_tools(root)
        return DirectoryStore(root, second), root
    if scheme[1].lower() not in ("http", "https"):
        raise BadInput(f"A cache is a directory, an s3:// bucket or an http(s) address, not {scheme[0]}")
    if fallback is not None:
        raise BadInput("A server's cache takes its fallback on the server: cacheapp add --fallback")
    from cacheapp.stores.remote import RemoteStore  # httpx is slow to import, and only a server needs it.

    store = RemoteStore(str(location).strip(), os.environ.get("CACHEAPP_TOKEN") if token is None else token)
    return store, store.url


def _refuse_another_tools(root: str) -> None:
    if os.path.isdir(root) and not os.path.isdir(os.path.join(root, layout.OWN)):
        from cacheapp.stores import discovery  # It loads every format, and most programs never get here.

        with suppress(OSError):
            if (found := discovery.at(root)) and found[0].format != harnessr.NAME:
                title = discovery.TITLES[found[0].format]
                raise BadInput(f"{root} is {title}'s cache, which cacheapp never changes. Choose another folder.")


def temporary_directory() -> str:
    """A path in a private folder that is deleted when this process, and not a child of it, ends."""
    import shutil
    import tempfile
    from multiprocessing.util import Finalize

    folder = tempfile.mkdtemp(prefix="cacheapp-")
    # Unlike atexit, this also runs at the end of a worker process.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
    return os.path.join(folder, "cache")
