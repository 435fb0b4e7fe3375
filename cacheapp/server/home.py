"""The server's folders and its address, as the installation and the environment set them. Needs no Django."""

import hashlib
import os
import secrets
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from cacheapp.core.errors import BadInput
from cacheapp.stores import locations
from cacheapp.system import os_errors, writing
from cacheapp.system.home import directory as directory

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


_PACKAGE = Path(__file__).resolve().parent.parent
_BASE = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES = _BASE / "templates"
STATIC = _BASE / "static"
# For the API's page. As an installed app, django-ninja would be imported by every command.
_ninja = find_spec("ninja")
assert _ninja is not None
NINJA = Path(str(_ninja.origin)).parent


def database_file() -> Path:
    return directory() / "cacheapp.sqlite3"


def has_database() -> bool:
    return bool(os.environ.get("CACHEAPP_DATABASE_URL")) or os.path.exists(database_file())


def prepare() -> Path:
    """Make the data directory. It holds the text of every reply, so only its owner may enter."""
    home = directory()
    if home.is_file():
        raise BadInput(f"The data directory {home} is a file. Set CACHEAPP_HOME to a folder.")
    with os_errors.translated(f"use the data directory {home}"):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home


def secret_key() -> str:
    if given := os.environ.get("CACHEAPP_SECRET_KEY"):
        return given
    path = prepare() / "secret-key"
    with os_errors.translated(f"use the data directory {path.parent}"):
        if not path.exists():
            with writing.staged(str(path), [secrets.token_urlsafe(48).encode()], mode=0o600) as staged:
                writing.place(staged, str(path))
        return path.read_text().strip()


def cookie_names(secret: str) -> tuple[str, str]:
    """The names of the sign-in and CSRF cookies.

    Cookies ignore the port, so two servers on one machine need names of their own.
    """
    instance = hashlib.sha256(f"cookie names {secret}".encode()).hexdigest()[:8]
    return f"cacheapp_{instance}", f"cacheapp_csrf_{instance}"


def storage() -> str:
    """Where the caches that the server makes or unpacks are kept."""
    given = os.environ.get("CACHEAPP_STORAGE", "").strip()
    return locations.resolve(given) if given else str(directory())


def public_url() -> str | None:
    """`CACHEAPP_URL` as an origin."""
    given = os.environ.get("CACHEAPP_URL", "").strip()
    if not given:
        return None
    with suppress(ValueError):
        parts = urlsplit(given.lower())
        if parts.scheme in ("http", "https") and parts.hostname and parts.path in ("", "/") and parts.port != 0:
            usual_port = ":443" if parts.scheme == "https" else ":80"
            return f"{parts.scheme}://{parts.netloc.removesuffix(usual_port)}"
    raise BadInput(f"CACHEAPP_URL must be like https://cache.example.org, with no path, not {given!r}.")


def number(name: str, default: float) -> float:
    given = os.environ.get(name, "").strip()
    with suppress(ValueError):
        if 0 < (value := float(given or default)) <= 100_000:
            return value
    raise BadInput(f"{name} must be a number above 0 and up to 100,000, not {given!r:.40}.")


def address() -> str:
    """Where a browser finds the server: the public address, or the last one that was served on."""
    with suppress(OSError):
        return public_url() or (directory() / "address").read_text().strip() or "http://127.0.0.1:8000"
    return "http://127.0.0.1:8000"


def remember_address(url: str) -> None:
    with suppress(OSError):
        (directory() / "address").write_text(url)


def bracketed(host: str) -> str:
    """A host as it is written in a URL."""
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
