"""Starts Django for a command, and brings the database up to date."""

import os
from contextlib import suppress

from cacheapp import files
from cacheapp.core.errors import Unavailable


def setup() -> None:
    import django

    # Not `setdefault`: the user may have this set for a Django project of their own.
    os.environ["DJANGO_SETTINGS_MODULE"] = "cacheapp.server.settings"
    django.setup()


def migrate() -> None:
    import filelock
    from django.conf import settings
    from django.core.management import call_command
    from django.db import DatabaseError, connection
    from django.db.migrations.executor import MigrationExecutor

    path = str(settings.DATABASES["default"]["NAME"])
    try:
        with files.explained(f"use the database {path}"), filelock.FileLock(f"{path}.lock"):
            # SQLite gives its -wal and -shm files the mode of this one.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, skip_checks=True)
    except DatabaseError as error:
        raise Unavailable(f"Cannot use the database {path}: {error}.") from error
