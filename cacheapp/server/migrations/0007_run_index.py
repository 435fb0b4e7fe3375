"""The index of runs, spend and budgets, and checks against the model. Unused columns go."""

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import cacheapp.server.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cacheapp", "0006_limits_and_prices"),
    ]

    operations = [
        migrations.RenameField(model_name="audit", old_name="finished", new_name="began"),
        migrations.AddField(model_name="audit", name="stamps", field=cacheapp.server.fields.JsonText(default=dict)),
        migrations.RemoveField(
            model_name="audit",
            name="done",
        ),
        migrations.RemoveField(
            model_name="audit",
            name="heartbeat",
        ),
        migrations.RemoveField(
            model_name="audit",
            name="total",
        ),
        migrations.RemoveField(
            model_name="countedkeys",
            name="seal",
        ),
        migrations.RemoveField(
            model_name="registeredcache",
            name="index_done",
        ),
        migrations.RemoveField(
            model_name="registeredcache",
            name="index_total",
        ),
        migrations.AddField(
            model_name="countedkeys",
            name="digest",
            field=models.CharField(db_default="", max_length=64),
        ),
        migrations.AddField(
            model_name="group",
            name="served_model",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="indexedentry",
            name="reply",
            field=models.CharField(db_default="", max_length=16),
        ),
        migrations.AddField(
            model_name="job",
            name="skipped",
            field=cacheapp.server.fields.JsonText(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="limit_tightened",
            field=models.FloatField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="repeated_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="registeredcache",
            name="repeated_to",
            field=models.TextField(blank=True, db_default=""),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="input_audio",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="input_image",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="output_audio",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="output_image",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="savedtokens",
            name="web_searches",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="token",
            name="budget",
            field=models.FloatField(null=True),
        ),
        migrations.CreateModel(
            name="IndexedRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run", models.CharField(max_length=64)),
                ("stamp", models.CharField(blank=True, max_length=64)),
                ("offsets", cacheapp.server.fields.JsonText(default=dict)),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "cache",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cacheapp.registeredcache"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Reservation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("dollars", models.FloatField()),
                ("process", models.CharField(max_length=32)),
                ("made", models.FloatField()),
                (
                    "token",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="reservations", to="cacheapp.token"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Verification",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64)),
                ("verdict", models.CharField(max_length=16)),
                ("result", cacheapp.server.fields.JsonText()),
                ("upstream", models.CharField(max_length=64)),
                ("actor", models.TextField()),
                ("finished", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "cache",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cacheapp.registeredcache"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="IndexedCall",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("time", models.FloatField()),
                ("key", models.CharField(db_index=True, max_length=64)),
                ("draw", models.BigIntegerField()),
                ("outcome", models.CharField(max_length=16)),
                ("reply", models.CharField(max_length=16, null=True)),
                ("cost", models.FloatField(null=True)),
                ("is_paid", models.BooleanField()),
                ("line", models.TextField()),
                ("cause", cacheapp.server.fields.JsonText(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="calls",
                        to="cacheapp.indexedrun",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("run", "time", "key", "draw"), name="one_row_per_call")
                ],
            },
        ),
        migrations.CreateModel(
            name="MonthlyCharge",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("month", models.CharField(max_length=7)),
                ("dollars", models.FloatField(default=0)),
                ("estimated", models.BigIntegerField(default=0)),
                (
                    "token",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="charges", to="cacheapp.token"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("token", "month"), name="one_charge_per_month")],
            },
        ),
        migrations.CreateModel(
            name="SpentTokens",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", models.TextField()),
                ("hits", models.BigIntegerField(default=0)),
                ("input", models.BigIntegerField(default=0)),
                ("cached_input", models.BigIntegerField(default=0)),
                ("output", models.BigIntegerField(default=0)),
                ("cache_write", models.BigIntegerField(db_default=0)),
                ("cache_write_1h", models.BigIntegerField(db_default=0)),
                ("input_audio", models.BigIntegerField(db_default=0)),
                ("input_image", models.BigIntegerField(db_default=0)),
                ("output_audio", models.BigIntegerField(db_default=0)),
                ("output_image", models.BigIntegerField(db_default=0)),
                ("web_searches", models.BigIntegerField(db_default=0)),
                ("nanodollars", models.BigIntegerField(db_default=0)),
                ("day", models.IntegerField()),
                ("actor", models.TextField(blank=True)),
                (
                    "cache",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="spending",
                        to="cacheapp.registeredcache",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("cache", "day", "actor", "model"), name="one_spend_per_day")
                ],
            },
        ),
    ]
