"""Confirmations, accepted findings, files set aside, ended sign-ins, and labels for tokens and the log."""

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cacheapp", "0004_prompts"),
    ]

    operations = [
        migrations.CreateModel(
            name="EndedSignIn",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("expires", models.DateTimeField()),
            ],
        ),
        migrations.AddField(
            model_name="logline",
            name="batch",
            field=models.TextField(blank=True, db_default=""),
        ),
        migrations.AddField(
            model_name="token",
            name="label",
            field=models.CharField(blank=True, db_default="", max_length=80),
        ),
        migrations.CreateModel(
            name="AcceptedFinding",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("code", models.CharField(max_length=32)),
                ("place", models.TextField(blank=True)),
                ("sha256", models.CharField(blank=True, max_length=64)),
                ("actor", models.TextField()),
                ("time", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "cache",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="accepted",
                        to="cacheapp.registeredcache",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="CountedKeys",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seal", models.CharField(max_length=64)),
                ("keys", models.BinaryField()),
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
            name="SetAsideFile",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.TextField()),
                ("original", models.TextField()),
                ("stored", models.TextField()),
                ("time", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "cache",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="set_aside",
                        to="cacheapp.registeredcache",
                    ),
                ),
            ],
        ),
    ]
