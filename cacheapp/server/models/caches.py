"""Registered caches, and what admins have done about them."""

from functools import cached_property

from django.db import models
from django.db.models import CASCADE, UniqueConstraint
from django.utils import timezone

from cacheapp.core.counts import hit_rate
from cacheapp.formats.registry import FORMATS
from cacheapp.server.fields import JsonText
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.opener import open_files
from cacheapp.stores.retention import PruneRule
from cacheapp.system import disks


class Counters(models.Model):
    hits = models.BigIntegerField(default=0)
    misses = models.BigIntegerField(default=0)
    writes = models.BigIntegerField(default=0)
    legacy_hits = models.BigIntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def lookups(self) -> int:
        return self.hits + self.misses

    @property
    def hit_rate(self) -> float | None:
        return hit_rate(self.hits, self.misses)


class RegisteredCache(Counters):
    """A name for a cache's location, with its settings and counters."""

    name = models.CharField(max_length=64, unique=True)
    path = models.TextField(unique=True)
    format = models.CharField(max_length=32, default="harnessr")
    fallback = models.TextField(blank=True)
    # For an upload, the folder that its archive was unpacked in. The audit covers all of that.
    archive_root = models.TextField(blank=True)
    keep_prompts = models.BooleanField(default=False)
    demo = models.BooleanField(default=False)
    trusted = models.BooleanField(default=True)
    trusted_digest = models.CharField(max_length=64, blank=True)
    cleared_at = models.FloatField(default=0)
    # The device and inode that last held entries, to tell an unmounted folder from an emptied one.
    folder_id = models.CharField(max_length=64, blank=True)
    revision = models.BigIntegerField(default=0)
    indexed_at = models.DateTimeField(null=True)  # None while much of the cache is still to be indexed.
    index_error = models.TextField(blank=True)
    # Files of another tool's cache that could not be read, so that entries may be missing.
    index_gaps = models.TextField(blank=True)
    # What it took on the disk when that was last measured. The first includes the second.
    disk_bytes = models.BigIntegerField(null=True)
    trash_bytes = models.BigIntegerField(null=True)
    # The standing limit, in seconds and bytes.
    older_than = models.FloatField(null=True)
    unused_for = models.FloatField(null=True)
    max_size = models.FloatField(null=True)
    limit_tightened = models.FloatField(default=0, db_default=0)  # When a size was last set or lowered.
    sweep_error = models.TextField(blank=True, db_default="")
    # The last time that the proxy gave one token the same sampled reply many times, and that token.
    repeated_at = models.DateTimeField(null=True)
    repeated_to = models.TextField(blank=True, db_default="")

    class Meta:
        db_table = "cacheapp_cache"
        ordering = ["name"]

    @cached_property
    def store(self) -> FileStore:
        store = open_files(self.path, FORMATS[self.format], fallback=self.fallback or None)
        store.name, store.folder_id = self.name, self.folder_id
        return store

    @cached_property
    def is_quick(self) -> bool:
        """Whether a look-up reads only this machine's own disks."""
        places = [each.location for each in (self.store, self.store.fallback) if each]
        return self.store.can.look_up and all(map(disks.is_on_local_disk, places))

    @property
    def indexing(self) -> bool:
        return self.indexed_at is None

    @property
    def limit(self) -> PruneRule | None:
        rule = PruneRule(self.older_than, self.unused_for, self.max_size)
        return None if rule == PruneRule(None, None, None) else rule

    def is_tighter(self, rule: PruneRule) -> bool:
        """Whether a new limit would leave the cache less room."""
        return rule.max_size is not None and (self.max_size is None or rule.max_size < self.max_size)


class PinnedRun(models.Model):
    """A pin from when they were kept here. It is moved into its cache as soon as that can be written."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="pins")
    run = models.CharField(max_length=64)
    name = models.TextField(blank=True)

    class Meta:
        ordering = ["pk"]


class Audit(models.Model):
    """A cache's last audit."""

    cache = models.OneToOneField(RegisteredCache, CASCADE, related_name="+")
    verdict = models.CharField(max_length=16, blank=True)
    report = JsonText(null=True)
    drift = JsonText(default=dict)
    stamps = JsonText(default=dict)
    """The change stamps of the entries and files that the report lists, by key or path."""
    error = models.TextField(blank=True)
    fingerprint = models.CharField(max_length=64, blank=True)
    began = models.DateTimeField(null=True)


class Verification(models.Model):
    """A cache's last check against the model. It holds only for the cache with this digest."""

    cache = models.OneToOneField(RegisteredCache, CASCADE, related_name="+")
    digest = models.CharField(max_length=64)
    verdict = models.CharField(max_length=16)
    result = JsonText()
    upstream = models.CharField(max_length=64)
    actor = models.TextField()
    finished = models.DateTimeField(default=timezone.now)


class Job(models.Model):
    """Work on a cache that is under way, was interrupted, or has just ended."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="jobs")
    kind = models.CharField(max_length=16)
    actor = models.TextField()
    done = models.BigIntegerField(default=0)
    total = models.BigIntegerField(default=0)
    heartbeat = models.FloatField()
    ended = models.BooleanField(default=False)
    failed = models.BooleanField(default=False)
    cancelled = models.BooleanField(db_default=False)  # Until it has ended, this is a request.
    message = models.TextField(blank=True)
    batch = models.TextField(blank=True, db_default="")  # The trash batch that would undo it.
    skipped = JsonText(null=True)  # Of an import: how many entries it skipped, and the first of them.


class CountedKeys(models.Model):
    """Some of the keys that a page counted when it asked for a confirmation."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")
    digest = models.CharField(max_length=64, db_default="")
    keys = models.BinaryField()  # Separated by spaces, and compressed.
    created = models.DateTimeField(default=timezone.now)


class AcceptedFinding(models.Model):
    """A finding that an admin has read and accepted. With a blank `place`, every finding of its kind."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="accepted")
    code = models.CharField(max_length=32)
    place = models.TextField(blank=True)  # An entry's key, or else a file's path.
    sha256 = models.CharField(max_length=64, blank=True)  # Of what was accepted. A change undoes the acceptance.
    actor = models.TextField()
    time = models.DateTimeField(default=timezone.now)


class SetAsideFile(models.Model):
    """A flagged file that was moved out of a cache, into the data directory."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="set_aside")
    path = models.TextField()  # As the audit names it.
    original = models.TextField()
    stored = models.TextField()
    time = models.DateTimeField(default=timezone.now)


class RecordedStep(models.Model):
    """A step of an attached recording. Detaching drops its content and keeps the row, so it counts once."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="steps")
    identity = models.CharField(max_length=64)
    recording = models.TextField()
    key = models.CharField(max_length=64, blank=True, db_index=True)
    legacy_key = models.CharField(max_length=16, blank=True, db_index=True)
    match = models.CharField(max_length=64, blank=True, db_index=True)
    content = JsonText(null=True)
    # For a step with no key: the one entry that has its reply, unless another step or entry has that too.
    matched_key = models.CharField(max_length=64, blank=True, db_default="", db_index=True)

    class Meta:
        constraints = [UniqueConstraint(fields=["cache", "identity"], name="one_row_per_step")]
