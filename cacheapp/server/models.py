"""The database: registrations, tokens and counters, and an index that can be rebuilt from the files."""

from functools import cached_property

from django.db import models
from django.db.models import CASCADE, Q, UniqueConstraint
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


class SavedTokens(models.Model):
    """The tokens that hits have spared at one tariff. `model` is the tariff's name."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="savings")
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
        db_table = "cacheapp_saving"
        constraints = [UniqueConstraint(fields=["cache", "model"], name="one_saving_per_model")]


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


class Audit(models.Model):
    """A cache's last audit."""

    cache = models.OneToOneField(RegisteredCache, CASCADE, related_name="+")
    verdict = models.CharField(max_length=16, blank=True)
    report = JsonText(null=True)
    drift = JsonText(default=dict)
    error = models.TextField(blank=True)
    fingerprint = models.CharField(max_length=64, blank=True)
    finished = models.DateTimeField(null=True)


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


class CountedKeys(models.Model):
    """Some of the keys that a page counted when it asked for a confirmation."""

    cache = models.ForeignKey(RegisteredCache, CASCADE, related_name="+")
    seal = models.CharField(max_length=64)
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

    class Meta:
        constraints = [UniqueConstraint(fields=["name"], condition=Q(revoked=None), name="one_live_token_per_name")]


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
