"""Starts Django for a command, and brings the database up to date."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module

from cacheapp.core.errors import Unavailable
from cacheapp.server import home
from cacheapp.system import os_errors

_OLDER_DJANGO = ' Django 5.2 works with SQLite 3.31 and PostgreSQL 14: python -m pip install "django<6"'


@cache
def setup() -> None:
    """Load Django with our settings, once."""
    # What is imported here stays for good, and looking for garbage in it would be a fifth of a command's time.
    gc.disable()
    import django

    # Not `setdefault`: the user may have this set for a Django project of their own.
    os.environ["DJANGO_SETTINGS_MODULE"] = "cacheapp.server.settings"
    django.setup()
    gc.freeze()
    gc.enable()


@cache
def migrate() -> None:
    """Bring the database up to date, once."""
    from django.core.management import call_command
    from django.db import DatabaseError, NotSupportedError, connection
    from django.db.migrations.executor import MigrationExecutor

    atexit.register(disconnect)
    name = str(connection.settings_dict["NAME"])
    try:
        with os_errors.translated(f"use the database {name}"), _one_at_a_time(name):
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, skip_checks=True)
    except DatabaseError as error:
        advice = _OLDER_DJANGO if isinstance(error, NotSupportedError) else ""
        raise Unavailable(f"Cannot use the database {name}: {' '.join(str(error).split())}{advice}") from error


def share_secret() -> None:
    """Take the secret key of the first node on this PostgreSQL, so that a sign-in on any node holds on all."""
    from django.conf import settings

    from cacheapp.server import database
    from cacheapp.server.models import SharedSecret

    if database.is_postgres() and not os.environ.get("CACHEAPP_SECRET_KEY"):
        settings.SECRET_KEY = SharedSecret.objects.get_or_create(pk=1, defaults={"value": settings.SECRET_KEY})[0].value
        settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME = home.cookie_names(settings.SECRET_KEY)
        database.release_connection()


def disconnect() -> None:
    """Close every database connection: before a fork, and at the end."""
    from django.db import connection

    connection.close()
    if close_pool := getattr(connection, "close_pool", None):
        close_pool()


@contextmanager
def _one_at_a_time(name: str) -> Iterator[None]:
    import filelock
    from django.db import connection

    from cacheapp.server import database

    if database.is_postgres():
        # Once without the pool, which would retry in silence and then hide the cause.
        with connection.wrap_database_errors:
            import_module("psycopg").connect(**connection.get_connection_params()).close()
        with database.advisory_lock(database.MIGRATING):
            yield
        return
    with filelock.FileLock(f"{name}.lock"):
        # SQLite gives its -wal and -shm files the mode of this one.
        with suppress(FileExistsError):
            os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        yield
