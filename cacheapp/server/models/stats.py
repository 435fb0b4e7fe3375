"""Counts of look-ups, tokens and money."""

from django.db import models
from django.db.models import CASCADE, UniqueConstraint
from django.utils import timezone

from cacheapp.server.fields import JsonText
from cacheapp.server.models.caches import Counters, RegisteredCache


class ShelvedUse(models.Model):
    """The hits of an entry that has left the index, kept for as long as it could be restored."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")
    key = models.CharField(max_length=64)
    hits = models.BigIntegerField()
    last_used = models.FloatField(null=True)
    shelved = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "key"], name="one_shelved_use_per_entry")]


class Traffic(Counters):
    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="traffic")
    hour = models.IntegerField()  # Hours since 1970.

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "hour"], name="one_row_per_hour")]


class TierTokens(models.Model):
    """The tokens of some calls in one price tier. `model` is the tier's name, and `hits` counts the calls."""

    model = models.TextField()
    hits = models.BigIntegerField(default=0)
    input = models.BigIntegerField(default=0)
    cached_input = models.BigIntegerField(default=0)
    output = models.BigIntegerField(default=0)
    cache_write = models.BigIntegerField(db_default=0)
    cache_write_1h = models.BigIntegerField(db_default=0)
    input_audio = models.BigIntegerField(db_default=0)
    input_image = models.BigIntegerField(db_default=0)
    output_audio = models.BigIntegerField(db_default=0)
    output_image = models.BigIntegerField(db_default=0)
    web_searches = models.BigIntegerField(db_default=0)
    nanodollars = models.BigIntegerField(db_default=0)

    class Meta:
        abstract = True


class SavedTokens(TierTokens):
    """The tokens that hits have spared."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="savings")

    class Meta:
        db_table = "cacheapp_saving"
        constraints = [UniqueConstraint(fields=["cache", "model"], name="one_saving_per_model")]


class SpentTokens(TierTokens):
    """The tokens that one actor has paid for on one day. A clear leaves them."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="spending")
    day = models.IntegerField()  # Days since 1970, in UTC.
    actor = models.TextField(blank=True)

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "day", "actor", "model"], name="one_spend_per_day")]


class ModelPrice(models.Model):
    """An admin's price for a model that has no list price, in dollars for a million tokens."""

    model = models.CharField(max_length=200, unique=True)
    input = models.FloatField()
    cached_input = models.FloatField()
    output = models.FloatField()


class UsageRun(models.Model):
    """What a run's usage report said last, so that only increases are added."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="runs")
    run = models.CharField(max_length=128)
    totals = JsonText()
    sent = models.FloatField(null=True)  # Over REST. None for a report that lies in the cache, and is read again.

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "run"], name="one_row_per_run")]


class Activity(models.Model):
    """One of a cache's latest look-ups and writes."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="activity")
    time = models.FloatField()
    kind = models.CharField(max_length=16)
    key = models.CharField(max_length=64, blank=True)
    actor = models.TextField()
    detail = models.TextField(blank=True)
    request = models.TextField(blank=True, db_default="")  # Of a miss, as JSON, in a cache that keeps prompts.
