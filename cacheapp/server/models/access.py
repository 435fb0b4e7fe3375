"""Tokens, upstreams, sign-ins and the log."""

from django.db import models
from django.db.models import CASCADE, Q, UniqueConstraint
from django.utils import timezone

from cacheapp.server.models.caches import RegisteredCache


class Token(models.Model):
    name = models.CharField(max_length=64)
    role = models.CharField(max_length=8)
    # What entries and the log call it, where a revoked token had its name.
    label = models.CharField(max_length=80, blank=True, db_default="")
    digest = models.CharField(max_length=64, unique=True)
    # Kept apart from the list, so that removing a token's last cache does not open all the others to it.
    all_caches = models.BooleanField(default=True)
    caches = models.ManyToManyField(RegisteredCache, through="TokenCache", related_name="+")
    created = models.DateTimeField(default=timezone.now)
    last_used = models.DateTimeField(null=True)
    revoked = models.DateTimeField(null=True)
    budget = models.FloatField(null=True)  # Dollars of the server's keys in a calendar month.

    class Meta:
        constraints = [UniqueConstraint(fields=["name"], condition=Q(revoked=None), name="one_live_token_per_name")]

    @property
    def shown_name(self) -> str:
        return self.label or self.name


class MonthlyCharge(models.Model):
    """What a token's calls have cost the server's keys in one month, over all caches."""

    token = models.ForeignKey(Token, CASCADE, related_name="charges")
    month = models.CharField(max_length=7)  # As in 2026-01, in UTC.
    dollars = models.FloatField(default=0)
    estimated = models.BigIntegerField(default=0)  # How many of the calls gave no token counts.

    class Meta:
        constraints = [UniqueConstraint(fields=["token", "month"], name="one_charge_per_month")]


class Reservation(models.Model):
    """The estimated cost of a call in flight, for a token with a budget."""

    token = models.ForeignKey(Token, CASCADE, related_name="reservations")
    dollars = models.FloatField()
    process = models.CharField(max_length=32)
    made = models.FloatField()


class Upstream(models.Model):
    """Where the proxy may forward. The provider's key stays in the environment, under the name `key_env`."""

    name = models.CharField(max_length=64, unique=True)
    url = models.TextField()
    key_env = models.TextField(blank=True)
    all_caches = models.BooleanField(default=True)
    caches = models.ManyToManyField(RegisteredCache, through="UpstreamCache", related_name="+")

    class Meta:
        ordering = ["name"]


class TokenCache(models.Model):
    token = models.ForeignKey(Token, CASCADE, related_name="+")
    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")

    class Meta:
        db_table = "cacheapp_token_caches"


class UpstreamCache(models.Model):
    upstream = models.ForeignKey(Upstream, CASCADE, related_name="+")
    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")

    class Meta:
        db_table = "cacheapp_upstream_caches"


class SignInLink(models.Model):
    token = models.ForeignKey(Token, CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    expires = models.DateTimeField()
    single_use = models.BooleanField()


class EndedSignIn(models.Model):
    """The hash of a cookie that was signed out, kept until that would have expired."""

    digest = models.CharField(max_length=64, unique=True)
    expires = models.DateTimeField()


class SharedSecret(models.Model):
    """The key that signs sign-ins, where several nodes must agree on it."""

    value = models.TextField()


class LogLine(models.Model):
    """One line of the log: who did what, to which cache."""

    time = models.DateTimeField(default=timezone.now)
    actor = models.TextField()
    action = models.CharField(max_length=32)
    cache = models.ForeignKey(RegisteredCache, models.SET_NULL, null=True, related_name="+")
    cache_name = models.CharField(max_length=64, blank=True)
    detail = models.TextField(blank=True)
    batch = models.TextField(blank=True, db_default="")  # The trash batch that a removal made.

    class Meta:
        db_table = "cacheapp_event"

    @property
    def rule(self) -> str:
        """How a removal chose its entries. Its line gives that in brackets, after their number."""
        return self.detail.partition("(")[2].rpartition(")")[0]
