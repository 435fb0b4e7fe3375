"""The server's application. Hits and the proxy's calls stay in the event loop, and all else goes to Django's threads.

So a call that waits holds no thread, and ends when its client leaves.
"""

from functools import partial

from cacheapp.server import boot

boot.setup()
boot.share_secret()

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from string import punctuation
from typing import Any
from urllib.parse import quote_from_bytes
from wsgiref.types import StartResponse, WSGIEnvironment

from a2wsgi import WSGIMiddleware
from django.core.handlers.wsgi import WSGIHandler

from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_BYTES
from cacheapp.gateway import claims
from cacheapp.server import middleware
from cacheapp.server.api import fast_path
from cacheapp.server.http_call import ClientLeft, HttpCall, Message, Receive, Send
from cacheapp.server.proxy import app as proxy
from cacheapp.server.proxy.forwarding import PREFIX
from cacheapp.system import event_loop

# A download holds its thread for as long as its reader likes.
_STORE_THREADS, _REQUEST_THREADS = 64, 256
_CHUNK = 64 * 1024
_handler = WSGIHandler()
_has_stopped, _sending = threading.Event(), set[asyncio.Timeout]()


async def application(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        return await _lifespan(receive, send)
    call = HttpCall(scope, receive, send)
    with suppress(ClientLeft):
        # Django refuses a foreign host.
        if middleware.is_our_host(call.headers.get("host", "")):
            if call.path.startswith(PREFIX):
                return await proxy.serve(call)
            if await fast_path.serve(call):
                return None
        query = quote_from_bytes(scope["query_string"], punctuation).encode()
        scope = {**scope, "query_string": query, "call": call}
        await _django(scope, call.receive, partial(_send_until_stopped, call))  # type: ignore[arg-type]
    return None


async def _send_until_stopped(call: HttpCall, message: Message) -> None:
    """Once the web server has stopped, a send neither ends nor fails, and Django's thread would wait for ever."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0 if _has_stopped.is_set() else None) as deadline:
            _sending.add(deadline)
            try:
                await call.send(message)
            finally:
                _sending.discard(deadline)


def _wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Django reads a body only as it needs it, and so only after it has checked the token."""
    call: HttpCall = environ["asgi.scope"]["call"]
    if call.path.startswith("/api/") and call.length is None:
        # Django reads no body that lacks a length, as a chunked one does.
        most = MAX_ARCHIVE_BYTES if call.path.endswith("/import") else MAX_BYTES
        environ |= {"CONTENT_LENGTH": str(most + 1), "cacheapp.chunked": True}
    return _in_chunks(_handler(environ, start_response), lambda: call.has_left or _has_stopped.is_set())


def _in_chunks(response: Any, has_left: Callable[[], bool]) -> Iterator[bytes]:
    """Each chunk takes a turn of the event loop, so small ones are joined. A download ends when its client leaves."""
    waiting = bytearray()
    with closing(response):
        for piece in response:
            waiting += piece
            if has_left():
                return
            if len(waiting) >= _CHUNK:
                yield bytes(waiting)
                waiting.clear()
        yield bytes(waiting)


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    event_loop.this_thread.must_not_wait = True
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_STORE_THREADS))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # What is loaded by now stays, so the garbage collector need not walk it again.
    gc.freeze()
    # A hit gives up the global lock at each system call, and would wait 5 ms each time for a busy thread.
    sys.setswitchinterval(0.001)
    await send({"type": "lifespan.startup.complete"})
    await receive()
    _has_stopped.set()
    for deadline in _sending:
        deadline.reschedule(0)
    # The threads of requests whose clients have left need the event loop to hear of that.
    await asyncio.to_thread(_django.executor.shutdown)
    claims.wait_for_released()
    await send({"type": "lifespan.shutdown.complete"})


def _end_with_parent() -> None:
    """Stop when the server does. A worker that outlived a killed server would keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


_django = WSGIMiddleware(_wsgi, workers=_REQUEST_THREADS, send_queue_size=2)  # type: ignore[arg-type]
