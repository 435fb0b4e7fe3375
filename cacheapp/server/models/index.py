"""The index of entries and runs, which can be rebuilt from the files."""

from django.db import models
from django.db.models import CASCADE, Q, UniqueConstraint
from django.utils import timezone

from cacheapp.server.fields import JsonText
from cacheapp.server.models.caches import RegisteredCache


class Group(models.Model):
    """The entries of one day that agree in every facet, with their totals.

    Pages count facets and draw charts from these few rows, however many entries there are.
    """

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="groups")
    model = models.TextField()
    served_model = models.TextField(db_default="")
    finish_reason = models.TextField()
    legacy = models.BooleanField()
    stored_by = models.TextField()
    findings = models.TextField()  # Codes, separated by spaces.
    usable = models.BooleanField()
    day = models.IntegerField()  # Days since 1970, in UTC.
    entries = models.BigIntegerField(default=0)
    bytes = models.BigIntegerField(default=0)
    tokens = models.BigIntegerField(default=0)

    class Meta:
        indexes = [models.Index(fields=["cache", "day"])]


class IndexedEntry(models.Model):
    """One entry file. Its text is in the cache's search table, under the same id."""

    # Without constraints or cascades: the indexer writes these rows by the thousand, and keeps them right.
    cache = models.ForeignKey(RegisteredCache, models.DO_NOTHING, db_index=False, db_constraint=False, related_name="+")
    group = models.ForeignKey(Group, models.DO_NOTHING, db_constraint=False, related_name="+")
    key = models.CharField(max_length=64)
    stamp = models.BigIntegerField()
    place = models.TextField(blank=True)  # Where it is inside another tool's container.
    recheck = models.FloatField(null=True)  # When to read it again, though it has not changed.
    created = models.FloatField()
    size = models.BigIntegerField()
    tokens = models.BigIntegerField()  # -1 if unknown.
    hits = models.BigIntegerField(default=0)
    last_used = models.FloatField(null=True)
    reply = models.CharField(max_length=16, db_default="")  # The start of its reply's hash. Blank if not known.

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "key"], name="one_row_per_entry")]
        indexes = [
            *(models.Index(fields=["cache", column]) for column in ("created", "size", "tokens", "hits")),
            models.Index(fields=["cache", "recheck"], condition=Q(recheck__isnull=False), name="entries_to_recheck"),
        ]


class IndexedRun(models.Model):
    """How much of a run's record is in `IndexedCall`."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")
    run = models.CharField(max_length=64)
    stamp = models.CharField(max_length=64, blank=True)  # Blank until all its calls are in.
    offsets = JsonText(default=dict)  # By file, the bytes that have been read.
    created = models.DateTimeField(default=timezone.now)


class IndexedCall(models.Model):
    run = models.ForeignKey(IndexedRun, CASCADE, related_name="calls", db_index=False)
    time = models.FloatField()
    key = models.CharField(max_length=64, db_index=True)
    draw = models.BigIntegerField()
    outcome = models.CharField(max_length=16)
    reply = models.CharField(max_length=16, null=True)  # The start of its hash, or blank. None if none was kept.
    cost = models.FloatField(null=True)
    is_paid = models.BooleanField()
    line = models.TextField()  # The call as its record has it.
    cause = JsonText(null=True)  # Why it missed, as first told here, if its record does not say.

    class Meta:
        constraints = [UniqueConstraint(fields=["run", "time", "key", "draw"], name="one_row_per_call")]


class SharedPrompt(models.Model):
    """A long message that many of a cache's prompts repeat. Their rows in the search table hold its mark."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")
    mark = models.CharField(max_length=16)
    text = models.TextField()
