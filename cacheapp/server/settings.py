"""Django's settings. Everything that a user may change comes from a `CACHEAPP_*` variable."""

import os
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import dj_database_url

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_BYTES
from cacheapp.server import home

DEBUG = False
HOME = home.prepare()
SECRET_KEY = home.secret_key()
PUBLIC_URL = home.public_url()

UPSTREAM_CALLS = int(home.number("CACHEAPP_UPSTREAM_CALLS", 4096))
UPSTREAM_TIMEOUT = home.number("CACHEAPP_UPSTREAM_TIMEOUT", 600)
SHUTDOWN_TIMEOUT = home.number("CACHEAPP_SHUTDOWN_TIMEOUT", 600)

# `serve --host` passes the names that it listens under to its workers in the second variable.
ALLOWED_HOSTS = [*home.LOOPBACK_HOSTS, *os.environ.get("_CACHEAPP_HOSTS", "").split()]
if PUBLIC_URL:
    ALLOWED_HOSTS.append(home.bracketed(urlsplit(PUBLIC_URL).hostname or ""))
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]

SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = home.cookie_names(SECRET_KEY)
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = bool(PUBLIC_URL and PUBLIC_URL.startswith("https:"))
CSRF_COOKIE_HTTPONLY = True
CSRF_FAILURE_VIEW = "cacheapp.server.pages.errors.csrf_failure"
MESSAGE_STORAGE = "django.contrib.messages.storage.cookie.CookieStorage"

INSTALLED_APPS = ["cacheapp.server", "django.contrib.staticfiles", "django_htmx"]

# A hit must be cheap, so sign-in, CSRF and messages are applied by `pages.base.page`, to pages alone.
MIDDLEWARE = ["cacheapp.server.middleware.guard", "whitenoise.middleware.WhiteNoiseMiddleware"]
ROOT_URLCONF = "cacheapp.server.urls"
DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_BYTES + 1  # One more, so that the parser sees a chunked body pass the limit.
DATA_UPLOAD_MAX_NUMBER_FIELDS = 10_000
FILE_UPLOAD_HANDLERS = ["django.core.files.uploadhandler.TemporaryFileUploadHandler"]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [home.TEMPLATES, home.NINJA / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["cacheapp.server.templatetags.figures"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]

STATIC_URL = "/static/"
STATICFILES_DIRS = [home.STATIC, home.NINJA / "static"]
WHITENOISE_USE_FINDERS = True
WHITENOISE_ALLOW_ALL_ORIGINS = False


def _postgres(url: str) -> dict[str, Any]:
    if not (find_spec("psycopg") and find_spec("psycopg_pool")):
        raise BadInput('PostgreSQL needs the `postgres` extra. In the checkout: pip install ".[postgres]"')
    try:
        given = dj_database_url.parse(url)
    except ValueError:
        raise BadInput("CACHEAPP_DATABASE_URL cannot be parsed. Percent-encode any marks in its password.") from None
    options = {
        "connect_timeout": 5,
        # So that the locks of a node that has vanished are freed within half a minute.
        # Our queries are too short to gain from JIT.
        "options": "-c tcp_keepalives_idle=10 -c tcp_keepalives_interval=5 -c tcp_keepalives_count=3 -c jit=off",
        "pool": {"min_size": 1, "max_size": 16, "timeout": 10},
    }
    return {**given, "CONN_HEALTH_CHECKS": True, "OPTIONS": options | given.get("OPTIONS", {})}


def _database() -> dict[str, Any]:
    url = os.environ.get("CACHEAPP_DATABASE_URL", "").strip()
    if url.startswith(("postgres://", "postgresql://")):
        return _postgres(url)
    if url and not url.startswith("sqlite:///"):
        raise BadInput("CACHEAPP_DATABASE_URL must be like postgres://user@host/name or sqlite:////var/lib/cacheapp.db")
    path = dj_database_url.parse(url)["NAME"] if url else str(home.database_file())
    # `secure_delete` overwrites removed text, which is what lets a purge leave none behind.
    pragmas = "journal_mode=WAL synchronous=NORMAL secure_delete=ON cache_size=-8000 journal_size_limit=67108864"
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": path,
        "OPTIONS": {
            # A transaction that starts by reading cannot wait for the write lock; it would fail at once.
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": ";".join(f"PRAGMA {pragma}" for pragma in pragmas.split()),
        },
    }


DATABASES = {"default": _database()}
# `serve` says how many workers it has. PostgreSQL may have other nodes.
HAS_OTHER_WORKERS = os.environ.get("_CACHEAPP_WORKERS") != "1" or "postgres" in DATABASES["default"]["ENGINE"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

TIME_ZONE = "UTC"
USE_TZ = True
USE_I18N = False

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "loggers": {
        "cacheapp": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "psycopg": {"handlers": [], "level": "CRITICAL"},
        # A miss is a 404, and is not worth a line.
        "django": {"handlers": ["stderr"], "level": "ERROR", "propagate": False},
    },
}
