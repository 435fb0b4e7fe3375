"""What PostgreSQL needs beyond the models."""

from typing import Any

from django.db import migrations

STATEMENTS = (
    # Ranges of keys assume the order of bytes, and PostgreSQL's default order is that of a language.
    'ALTER TABLE cacheapp_indexedentry ALTER COLUMN key TYPE varchar(64) COLLATE "C"',
    # A cache that is newer than the statistics would seem to have one row. Any index that starts with its id
    # would then do for finding a key, and each look-up in the index would read the whole cache.
    "ALTER TABLE cacheapp_indexedentry ALTER COLUMN cache_id SET STATISTICS 0",
)


def adapt(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        for statement in STATEMENTS:
            editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("cacheapp", "0001_initial")]
    operations = [migrations.RunPython(adapt, migrations.RunPython.noop)]
