"""Standing limits, pinned runs, sizes on the disk, and prices."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cacheapp", "0005_confirmations"),
    ]

    operations = [
        migrations.CreateModel(
            name="ModelPrice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", models.CharField(max_length=200, unique=True)),
                ("input", models.FloatField()),
                ("cached_input", models.FloatField()),
                ("output", models.FloatField()),
            ],
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="disk_bytes",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="max_size",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="older_than",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="sweep_error",
            field=models.TextField(blank=True, db_default=""),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="trash_bytes",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="unused_for",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="cache_write",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="cache_write_1h",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="nanodollars",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.CreateModel(
            name="PinnedRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run", models.CharField(max_length=64)),
                ("name", models.TextField(blank=True)),
                (
                    "cache",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="pins", to="cacheapp.registeredcache"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
    ]
