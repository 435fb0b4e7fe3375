"""The run's side of the start-up hook: what the hook is told, and what it tells."""

import hmac
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cacheapp import hook
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.gateway.forward.connection import USUAL_WAY, Connection, Origin, Way
from cacheapp.gateway.forward.lost_hook import SHELL_ASSIGNMENT, Loaders
from cacheapp.gateway.upstream import Headers
from cacheapp.runs.draws import NO_HINTS, Hints

HEADER = b"cacheapp-hook"
_PACKAGE = "_cacheapp_hook"


class Handover(NamedTuple):
    """What is known of a request beside its own words. Only a hook can tell more than the origin."""

    origin: Origin
    way: Way = USUAL_WAY
    hints: Hints = NO_HINTS
    is_hooked: bool = False
    can_resend: bool = False
    """Whether the program makes the call itself if it is told to."""


def read_handover(header: bytes, password: str) -> Handover | None:
    """None unless a hook of this run wrote the header."""
    with suppress(BadInput, ValueError):
        told = Node(jsontext.parse(header))
        parts = urlsplit(told["origin"].text)
        if hmac.compare_digest(told["password"].text.encode(), password.encode()) and parts.hostname:
            origin = Origin(parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
            proxy = None if told["proxy"].value is None else told["proxy"].text
            way = Way(json.dumps(told["tls"].value) if told["tls"] else "", proxy)
            return Handover(origin, way, Hints.from_json(told), True, told["resends"].value is True)
    return None


def as_sent(headers: Headers, origin: Origin) -> Headers:
    """A handed-over request's headers as the program gave them. Its library may have named the run as the host."""
    return [
        (name, origin.address if name.lower() == "host" and value.startswith("127.0.0.1:") else value)
        for name, value in headers
        if name.lower() != HEADER.decode()
    ]


async def hand_back(connection: Connection, error_code: str = "direct") -> None:
    """Tell a hook to send the request itself. One that cannot raises the error."""
    await connection.answer(200, [(HEADER, error_code.encode())], b"")


def watch(folder: str, address: str) -> None:
    """Have the hooks hand over every request to a host."""
    with suppress(OSError):
        Path(folder, "python", _PACKAGE, f"watched-{address.encode().hex()}").touch()


def install(folder: str, settings: Mapping[str, Any]) -> Loaders:
    """Copy the hook into the run's folder. Returns what has Python and Node load it."""
    site = os.path.join(folder, "python")
    package = shutil.copytree(os.path.dirname(hook.__file__), os.path.join(site, _PACKAGE))
    os.replace(os.path.join(package, "sitecustomize.py"), os.path.join(site, "sitecustomize.py"))
    require = f"--require {json.dumps(os.path.join(package, 'node.cjs'), ensure_ascii=False)}"
    loaders = {"PYTHONPATH": [site, os.pathsep], "NODE_OPTIONS": [require, " "]}
    told = {**settings, "loaders": loaders, "assignment": SHELL_ASSIGNMENT}
    Path(package, "settings.json").write_text(json.dumps(told), "utf-8")
    return loaders


def notes(folder: str) -> list[tuple[str, str]]:
    """What the hooks noted: each host that was `reached` or `refused`, and each library that `failed`."""
    with suppress(OSError):
        lines = Path(folder, "python", _PACKAGE, "hosts.txt").read_text("utf-8", "replace").splitlines()
        return [(kind, what) for kind, _, what in (line.partition(" ") for line in dict.fromkeys(lines))]
    return []
