"""Ranges of keys assume the order of bytes, and PostgreSQL's default order is that of a language."""

from typing import Any

from django.db import migrations


def order_by_bytes(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute('ALTER TABLE cacheapp_indexedentry ALTER COLUMN key TYPE varchar(64) COLLATE "C"')


class Migration(migrations.Migration):
    dependencies = [("cacheapp", "0001_initial")]
    operations = [migrations.RunPython(order_by_bytes, migrations.RunPython.noop)]
