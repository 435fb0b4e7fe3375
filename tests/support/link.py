"""A network link on loopback, which can be slow and can drop."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Link:
    """Forwards to `url`. Each request is delayed by `latency`, and those with the numbers in `drops` are cut off."""

    def __init__(self, url, latency=0.0, drops=()):
        self._target, self._latency, self.drops = ("127.0.0.1", urlsplit(url).port), latency, drops
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url, self.requests, self._open = f"http://127.0.0.1:{self._listener.getsockname()[1]}", [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut()

    def cut(self):
        for each in (self._listener, *self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(self._target)
                self._open += near, far
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=(near, far, True), daemon=True).start()
                threading.Thread(target=self._copy, args=(far, near, False), daemon=True).start()

    def _copy(self, source, target, is_outward):
        with source, suppress(OSError):
            while chunk := source.recv(1 << 20):
                if is_outward and b" /api/v1/" in chunk[:16]:
                    self.requests.append(chunk.partition(b" HTTP")[0].decode())
                    if len(self.requests) in self.drops:
                        break
                    time.sleep(self._latency)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)
