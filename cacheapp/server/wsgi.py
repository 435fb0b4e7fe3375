"""The WSGI application. It serves requests; whoever runs it also runs `background.watcher`.

WSGI cannot tell that a client has left while its call waits, so `cacheapp serve` runs `rsgi` in front of this.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from cacheapp.server import boot

boot.setup()
boot.share_secret()

from django.core.handlers.wsgi import WSGIHandler  # noqa: E402

from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_BYTES  # noqa: E402
from cacheapp.gateway.messages import Answer, Head  # noqa: E402
from cacheapp.server import middleware  # noqa: E402
from cacheapp.server.api import fast_path  # noqa: E402
from cacheapp.server.proxy import app as proxy  # noqa: E402
from cacheapp.server.proxy.forwarding import PREFIX, ProxyRequest  # noqa: E402

_django = WSGIHandler()
_starting, _loops = threading.Lock(), list[asyncio.AbstractEventLoop]()


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Send the proxy and plain hits past Django. A foreign host goes to Django, which refuses it."""
    path = environ["PATH_INFO"]
    if middleware.is_our_host(environ.get("HTTP_HOST", "")):
        if path.startswith(PREFIX):
            return _proxy(environ, start_response)
        if plain := fast_path.answer(environ):
            middleware.begin(start_response, *plain[:2])
            return [plain[2]]
    if path.startswith("/api/") and environ.get("wsgi.input_terminated") and not environ.get("CONTENT_LENGTH"):
        # Django reads no body that lacks a length, as a chunked one does.
        most = MAX_ARCHIVE_BYTES if path.endswith("/import") else MAX_BYTES
        environ |= {"CONTENT_LENGTH": str(most + 1), "cacheapp.chunked": True}
    return _django(environ, start_response)


def _proxy(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    incoming = ProxyRequest.of(environ)
    try:
        found = proxy.look_up(proxy.admit(incoming), middleware.read_body(environ))
    except proxy.FAILURES as error:
        found = proxy.refusal(incoming, error)
    pieces: Generator[Any, None, None]
    pieces = _blocking(proxy.forward(found)) if isinstance(found, proxy.Miss) else (each for each in [found])
    first: Answer | Head = next(pieces)
    head = first.head if isinstance(first, Answer) else first
    middleware.begin(start_response, head.status, proxy.headers_of(head))
    if isinstance(first, Answer):
        pieces.close()
        return [first.body]
    return pieces


def _blocking(pieces: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
    def wait_for(step: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(step, _loop()).result()

    try:
        with suppress(StopAsyncIteration):
            while True:
                yield wait_for(anext(pieces))
    finally:
        wait_for(pieces.aclose())


def _loop() -> asyncio.AbstractEventLoop:
    """Where the proxy's calls wait, under a web server that has no event loop."""
    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="proxy", daemon=True).start()
    return _loops[0]
