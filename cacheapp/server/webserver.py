"""Runs the application on Granian.

LIBRARY INTERNALS: Granian has no hook for after its workers start, nor for what a signal does, so `serve` overrides
three of its methods, and uses two attributes. `tests/test_library_internals.py` fails when Granian changes them.
"""

import errno
import ipaddress
import math
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any

from cacheapp.core.errors import BadInput
from cacheapp.server import boot, home
from cacheapp.system import supervise

_MOST_CONNECTIONS = 30_000
_STOPPING = "Waiting up to {:g} s for the calls in flight. Press Ctrl-C again to drop them."


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    ip: str
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    @property
    def local_ip(self) -> str:
        """Where this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.ip, self.ip)

    @property
    def url(self) -> str:
        return f"http://{home.bracketed(self.host if self.local_ip == self.ip else self.local_ip)}:{self.port}"

    @property
    def host_names(self) -> list[str]:
        """What a request's Host may be, beside loopback and the public address."""
        return (
            [home.bracketed(self.host), home.bracketed(self.ip)] if self.local_ip == self.ip else [socket.gethostname()]
        )


class _WakefulEvent(threading.Event):
    """Python handles a signal only once the main thread runs, and one that reaches another thread does not wake it."""

    def wait(self, timeout: float | None = None) -> bool:
        while timeout is None and not super().wait(0.25):
            pass
        return super().wait(timeout)


def claim(host: str, port: int) -> Address:
    """Check that the port is free. Granian would share one with another server, and say nothing."""
    host = host.strip().strip("[]")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.create_server(place[:2], family=family) as probe:
            return Address(host, str(place[0]), probe.getsockname()[1])
    except (socket.gaierror, UnicodeError):
        raise BadInput(f"{host!r} is not an address or a name of this machine.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BadInput(f"Port {port} is in use. Stop what is using it, or choose another with --port.") from None
        raise BadInput(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from None


def serve(address: Address, workers: int, when_ready: Callable[[], None]) -> None:
    """Serve until a signal stops it. `when_ready` runs on a thread, once a request has been answered."""
    from django.conf import settings
    from django.urls import get_resolver
    from granian import Granian
    from granian.constants import Interfaces, Loops
    from granian.log import LogLevels

    class Server(Granian):  # type: ignore[misc,valid-type]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.main_loop_interrupt = _WakefulEvent()

        def startup(self, *arguments: Any, **options: Any) -> None:
            super().startup(*arguments, **options)
            # Only now, so that the workers were forked from a process with no threads.
            threading.Thread(target=_wait_for, args=(address, when_ready), daemon=True).start()

        def signal_handler_interrupt(self, *arguments: Any, **options: Any) -> None:
            """The first signal lets the calls in flight end, and a second one does not."""
            for worker in multiprocessing.active_children() if self.interrupt_signal else ():
                worker.kill()
            super().signal_handler_interrupt(*arguments, **options)
            when_slow = threading.Timer(2, print, [_STOPPING.format(settings.SHUTDOWN_TIMEOUT)], {"file": sys.stderr})
            when_slow.daemon = True
            when_slow.start()

        def signal_handler_reload(self, *arguments: Any, **options: Any) -> None:
            """A closed terminal stops the server. Granian would fork new workers."""
            self.signal_handler_interrupt()

    supervise.allow_open_files()
    # Import every view once, before the fork, and hand the workers no open database connection.
    get_resolver().check()
    boot.disconnect()
    Server(
        "cacheapp.server.asgi:application",
        address=address.ip,
        port=address.port,
        interface=Interfaces.ASGI,
        # By default Granian takes whichever loop happens to be installed.
        loop=Loops.asyncio if sys.platform == "win32" else Loops.uvloop,
        workers=workers,
        websockets=False,
        backlog=4096,
        backpressure=_MOST_CONNECTIONS,
        log_level=LogLevels.error,
        workers_kill_timeout=math.ceil(settings.SHUTDOWN_TIMEOUT),
    ).serve()


def has_display() -> bool:
    """Whether a browser window can open. Otherwise Python would open a text browser in the server's own terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _wait_for(address: Address, when_ready: Callable[[], None]) -> None:
    while True:
        try:
            with closing(HTTPConnection(address.local_ip, address.port, timeout=30)) as connection:
                connection.request("GET", "/healthz")
                connection.getresponse()
            break
        except (OSError, HTTPException):
            time.sleep(0.02)
    when_ready()
