"""Lets a job be cancelled and undone. Three models get plainer names, and keep their tables and columns."""

from django.db import migrations, models
from django.db.migrations.operations.base import Operation

_RENAMED = {"Cache": "RegisteredCache", "Event": "LogLine", "Saving": "SavedTokens"}


def _link_table(owner: str) -> list[Operation]:
    """Declare a many-to-many table, whose column would otherwise follow the model's new name."""
    name, cache = owner.lower(), "cacheapp.registeredcache"
    fields: list[tuple[str, models.Field]] = [
        ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
        (name, models.ForeignKey(f"cacheapp.{name}", on_delete=models.CASCADE, related_name="+")),
        ("cache", models.ForeignKey(cache, on_delete=models.CASCADE, related_name="+")),
    ]
    return [
        migrations.CreateModel(f"{owner}Cache", fields, {"db_table": f"cacheapp_{name}_caches"}),
        migrations.AlterField(
            name, "caches", models.ManyToManyField(cache, through=f"cacheapp.{owner}Cache", related_name="+")
        ),
    ]


class Migration(migrations.Migration):
    dependencies = [("cacheapp", "0002_postgres")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                *(migrations.RenameModel(old, new) for old, new in _RENAMED.items()),
                *(migrations.AlterModelTable(new, f"cacheapp_{old.lower()}") for old, new in _RENAMED.items()),
                *_link_table("Token"),
                *_link_table("Upstream"),
            ]
        ),
        migrations.AddField("job", "cancelled", models.BooleanField(db_default=False)),
        migrations.AddField("job", "batch", models.TextField(blank=True, db_default="")),
    ]
