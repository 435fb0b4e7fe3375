"""The WSGI application. It serves requests; whoever runs it also runs `background.watcher`."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.core.handlers.wsgi import WSGIHandler

from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_BYTES
from cacheapp.server import boot


def _load() -> WSGIApplication:
    boot.setup()
    boot.share_secret()
    from cacheapp.server.api import fast_path
    from cacheapp.server.middleware import is_our_host
    from cacheapp.server.proxy import app as proxy
    from cacheapp.server.proxy.forwarding import PREFIX

    threading.Thread(target=_end_with_parent, daemon=True).start()
    django = WSGIHandler()
    # What is loaded by now stays, so the garbage collector need not walk it again.
    gc.freeze()

    def dispatch(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Send the proxy and plain hits past Django. A foreign host goes to Django, which refuses it."""
        if is_our_host(environ.get("HTTP_HOST", "")):
            if environ["PATH_INFO"].startswith(PREFIX):
                return proxy.application(environ, start_response)
            if answered := fast_path.answer(environ, start_response):
                return answered
        path = environ["PATH_INFO"]
        if path.startswith("/api/") and environ.get("wsgi.input_terminated") and not environ.get("CONTENT_LENGTH"):
            # Django reads no body that lacks a length, as a chunked one does.
            most = MAX_ARCHIVE_BYTES if path.endswith("/import") else MAX_BYTES
            environ |= {"CONTENT_LENGTH": str(most + 1), "cacheapp.chunked": True}
        return django(environ, start_response)

    return dispatch


def _end_with_parent() -> None:
    """Stop when the server does. A worker that outlived a killed server would keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


application = _load()
