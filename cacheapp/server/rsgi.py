"""What `cacheapp serve` runs, on Granian's own interface. Hits and the proxy's calls stay in the event loop.

So a call that waits holds no thread, and ends when its client leaves. All else goes to `wsgi`, on a thread.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from granian.rsgi import ProtocolClosed, ProtocolError  # type: ignore[attr-defined]

from cacheapp.server import wsgi

# isort: split
from cacheapp.core.limits import MAX_BYTES
from cacheapp.gateway import claims
from cacheapp.gateway.messages import Answer, Head
from cacheapp.server import bridge, middleware
from cacheapp.server.api import fast_path
from cacheapp.server.middleware import PROTECTIVE_HEADERS
from cacheapp.server.proxy import app as proxy
from cacheapp.server.proxy.forwarding import PREFIX, ProxyRequest
from cacheapp.system import event_loop
from cacheapp.system.event_loop import MustWait

T = TypeVar("T")
_STORE_THREADS = 64


class _Application:
    def __rsgi_init__(self, loop: asyncio.AbstractEventLoop) -> None:
        event_loop.this_thread.must_not_wait = True
        loop.set_default_executor(ThreadPoolExecutor(_STORE_THREADS))
        threading.Thread(target=_end_with_parent, daemon=True).start()
        # What is loaded by now stays, so the garbage collector need not walk it again.
        gc.freeze()
        # A hit gives up the global lock at each system call, and would wait 5 ms each time for a busy thread.
        sys.setswitchinterval(0.001)

    def __rsgi_del__(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.run_until_complete(bridge.all_ended())
        claims.wait_for_released()

    async def __rsgi__(self, scope: Any, protocol: Any) -> None:
        environ = bridge.environ_of(scope)
        try:
            if middleware.is_our_host(environ.get("HTTP_HOST", "")):
                if environ["PATH_INFO"].startswith(PREFIX):
                    return await _proxy(environ, protocol)
                try:
                    if plain := fast_path.answer(environ):
                        protocol.response_bytes(plain[0], plain[1] + PROTECTIVE_HEADERS, plain[2])
                        return None
                except MustWait:
                    pass
            await bridge.serve(wsgi.application, environ, protocol)
        except (ProtocolClosed, ProtocolError):
            pass  # The client has left.


async def _proxy(environ: dict[str, Any], protocol: Any) -> None:
    incoming = ProxyRequest.of(environ)
    try:
        admitted = await _soon(proxy.admit, incoming)
        found = await _soon(proxy.look_up, admitted, await bridge.read_body(environ, protocol, MAX_BYTES))
    except proxy.FAILURES as error:
        found = proxy.refusal(incoming, error)
    if isinstance(found, Answer):
        return _send(protocol, found)
    relaying, leaving = asyncio.create_task(_relay(found, environ, protocol)), asyncio.create_task(_gone(protocol))
    await asyncio.wait([relaying, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    relaying.cancel()
    with suppress(asyncio.CancelledError):
        await relaying
    return None


async def _soon(work: Callable[..., T], *arguments: Any) -> T:
    """Do work here if it need not wait, and otherwise on a thread."""
    try:
        return work(*arguments)
    except MustWait:
        return await asyncio.to_thread(work, *arguments)


async def _gone(protocol: Any) -> None:
    await protocol.client_disconnect()


async def _relay(miss: proxy.Miss, environ: dict[str, Any], protocol: Any) -> None:
    stream: Any = None
    try:
        async with aclosing(proxy.forward(miss)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Answer):
                    _send(protocol, piece)
                elif isinstance(piece, Head):
                    stream = protocol.response_stream(piece.status, proxy.headers_of(piece) + PROTECTIVE_HEADERS)
                elif piece:
                    await stream.send_bytes(piece)
    except ConnectionAbortedError:
        await asyncio.to_thread(bridge.break_connection, environ)


def _send(protocol: Any, answer: Answer) -> None:
    protocol.response_bytes(answer.head.status, proxy.headers_of(answer.head) + PROTECTIVE_HEADERS, answer.body)


def _end_with_parent() -> None:
    """Stop when the server does. A worker that outlived a killed server would keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


application = _Application()
