"""Lets search cover prompts. Each cache's search table is made anew, and the watcher fills it again from the files."""

from typing import Any

from django.db import migrations, models

from cacheapp.server.index import search


def index_again(apps: Any, editor: Any) -> None:
    """The entries' rows stay, with their hits. No file has the stamp 0, so each is read again."""
    caches = apps.get_model("cacheapp", "RegisteredCache").objects
    for cache_id in caches.values_list("pk", flat=True):
        search.create_table(cache_id)
    apps.get_model("cacheapp", "IndexedEntry").objects.update(stamp=0)
    caches.update(indexed_at=None)


class Migration(migrations.Migration):
    dependencies = [("cacheapp", "0003_jobs")]

    operations = [
        migrations.AddField("activity", "request", models.TextField(blank=True, db_default="")),
        migrations.AddField(
            "recordedstep", "matched_key", models.CharField(blank=True, db_default="", db_index=True, max_length=64)
        ),
        migrations.CreateModel(
            "SharedPrompt",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("mark", models.CharField(max_length=16)),
                ("text", models.TextField()),
                ("cache", models.ForeignKey("cacheapp.registeredcache", on_delete=models.CASCADE, related_name="+")),
            ],
        ),
        migrations.RunPython(index_again, migrations.RunPython.noop),
    ]
