import uuid
from datetime import datetime

from django.db import models
from django.utils import timezone

from kb.models.run import Run
from registry.models.attempt import Attempt
from trainkeep.api.metrics import MAX_NAME_LENGTH
from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField


class Status(models.TextChoices):
    """The state of a copy's bytes, best first. A checkpoint has that of its best copy."""

    VERIFIED = "verified"
    PENDING = "pending"
    UNREACHABLE = "unreachable"
    CORRUPT = "corrupt"
    MISSING = "missing"
    DELETED = "deleted"


# "Could not check" says nothing about the bytes.
UNDECIDED = (Status.PENDING, Status.UNREACHABLE)
GONE = (Status.MISSING, Status.DELETED)
STORED = tuple(status for status in Status if status not in GONE)


class Tier(models.TextChoices):
    """Where a copy lies, nearest first."""

    MEMORY = "memory"
    LOCAL = "local"
    REMOTE = "remote"


class DrillState(models.TextChoices):
    NONE = "none", "Not drilled"
    PASSED = "passed"
    FAILED = "failed"


class Checkpoint(models.Model):
    """A saved training state. `status`, `drill` and `tainted` are three separate facts."""

    # For lists. What descends from what is in `registry.history.lineage`.
    NEWEST_FIRST = ("-saved_at", "-step")
    SAFE = models.Q(status=Status.VERIFIED, tainted=False) & ~models.Q(drill=DrillState.FAILED)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="checkpoints", db_index=False)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="checkpoints", db_index=False)
    # Its reporter named no attempt, so `attempt` is derived, and may change as facts arrive.
    attempt_inferred = models.BooleanField(default=False)
    step = models.BigIntegerField()
    # Where it was first registered. Its copies say where it can be read now.
    uri = models.TextField()
    tier = models.CharField(max_length=6, choices=Tier.choices, default=Tier.REMOTE)
    base = models.ForeignKey("self", models.SET_NULL, null=True, related_name="differentials")
    saved_at = models.DateTimeField()
    # The time as it was reported, if `saved_at` had to be corrected.
    reported_saved_at = models.DateTimeField(null=True)
    registered_at = models.DateTimeField(default=timezone.now)
    blocking_seconds = models.FloatField(null=True)

    status = models.CharField(max_length=11, choices=Status.choices, default=Status.PENDING)
    drill = models.CharField(max_length=6, choices=DrillState.choices, default=DrillState.NONE)
    tainted = models.BooleanField(default=False)
    pinned = models.BooleanField(default=False)
    # A person has let retention treat it like any other, though it is final or suspect.
    released = models.BooleanField(default=False)
    # When retention first saw that the run cannot fall back on this checkpoint, by the server's
    # clock.
    uncounted_since = models.DateTimeField(null=True)
    # It is deleted, and the bulky parts of its record are dropped.
    compacted = models.BooleanField(default=False)

    # The same for the same bytes under any name (see `registry.checkpoints.contents`). Empty until
    # the digests are known, and kept after the files are gone.
    contents = models.CharField(max_length=32, blank=True)
    # The algorithm of the files' digests. Two `contents` can be compared only if they share it.
    contents_algorithm = models.CharField(max_length=13, blank=True)
    # False for a save of the weights alone. None until a sound reading has found tensors.
    has_optimizer = models.BooleanField(null=True)
    format = models.CharField(max_length=40, blank=True)
    size_bytes = models.BigIntegerField(null=True)
    file_count = models.PositiveIntegerField(null=True)
    checked_at = models.DateTimeField(null=True)
    # It was written wrong, so every faithful copy is corrupt too.
    bad_contents = models.BooleanField(default=False)
    findings = models.JSONField(default=list)
    metadata = MaskedJSONField(default=dict)

    class Meta:
        indexes = [
            models.Index(fields=["attempt", "-saved_at", "-step"], name="checkpoint_by_attempt"),
            models.Index(fields=["attempt", "-step", "-saved_at"], name="checkpoint_by_lineage"),
            models.Index(fields=["run", "-saved_at", "-step"], name="checkpoint_by_run"),
            models.Index(fields=["status", "-saved_at"], name="checkpoint_by_status"),
            models.Index(fields=["-saved_at", "-step"], name="checkpoint_by_time"),
            models.Index(fields=["run", "-step"], name="checkpoint_by_step"),
            models.Index(fields=["contents"], name="checkpoint_by_contents"),
            models.Index(fields=["step", "contents_algorithm"], name="checkpoint_by_algorithm"),
            *(
                models.Index(fields=["run"], condition=rare, name=name)
                for name, rare in {
                    "checkpoint_full": models.Q(has_optimizer=True),
                    "checkpoint_released": models.Q(released=True),
                    "checkpoint_uncompacted": models.Q(status="deleted", compacted=False),
                }.items()
            ),
            *(
                models.Index(fields=["-saved_at", "-step"], condition=rare, name=name)
                for name, rare in {
                    "checkpoint_tainted": models.Q(tainted=True),
                    "checkpoint_pinned": models.Q(pinned=True),
                    "checkpoint_drill_failed": models.Q(drill="failed"),
                }.items()
            ),
        ]

    def __str__(self) -> str:
        return f"step {self.step}"

    @property
    def metrics(self) -> dict[str, float]:
        """By name. A list should prefetch `metric_rows`."""
        return dict(sorted((row.name, row.value) for row in self.metric_rows.all()))

    @property
    def stamp(self) -> datetime:
        """When its reporter said that it was saved."""
        return self.reported_saved_at or self.saved_at

    @property
    def safe(self) -> bool:
        """Whether it matches `SAFE`."""
        return (
            self.status == Status.VERIFIED and not self.tainted and self.drill != DrillState.FAILED
        )


class Metric(models.Model):
    """One finite number about a checkpoint, such as its validation loss."""

    checkpoint = models.ForeignKey(
        Checkpoint, models.CASCADE, related_name="metric_rows", db_index=False
    )
    name = models.CharField(max_length=MAX_NAME_LENGTH)
    value = models.FloatField()
    # The checkpoint's, repeated here so that one index gives a run's checkpoints in order of value.
    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    step = models.BigIntegerField()
    # The checkpoint is deleted or tainted, so the search for the best one need not read this row.
    ruled_out = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["checkpoint", "name"], name="metric_once")]
        indexes = [
            models.Index(
                fields=["run", "name", "value", "step", "checkpoint"], name="metric_by_value"
            ),
            models.Index(
                fields=["run", "name", "value", "step", "checkpoint"],
                condition=models.Q(ruled_out=False),
                name="metric_of_contender",
            ),
        ]


class Manifest(models.Model):
    """The bulky part of a checkpoint's record, kept apart so that lists stay quick."""

    checkpoint = models.OneToOneField(
        Checkpoint, models.CASCADE, primary_key=True, related_name="manifest"
    )
    # [{path, size, digest}], from the writer or else from the first sound verification.
    # A long list is dropped once the checkpoint is deleted.
    files = models.JSONField(default=list)
    # Tensor statistics, which the next checkpoint is compared with.
    profile = models.JSONField(null=True)


class Copy(models.Model):
    """One location of a checkpoint's files."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="copies")
    uri = models.TextField()
    # A digest of the normalised URI, so that two spellings of a location match and the index stays
    # small.
    place = models.CharField(max_length=32)
    tier = models.CharField(max_length=6, choices=Tier.choices, default=Tier.REMOTE)
    status = models.CharField(max_length=11, choices=Status.choices, default=Status.PENDING)
    created_at = models.DateTimeField(default=timezone.now)
    checked_at = models.DateTimeField(null=True)
    # Why it has its status, where the findings do not say.
    detail = MaskedTextField(blank=True)
    findings = models.JSONField(default=list)
    # For a node-local copy, which the server cannot read: {path: host}.
    hosts = models.JSONField(default=dict)
    # {path: mtime or ETag} as first read or last found sound, to tell whether a file has changed.
    versions = models.JSONField(default=dict)
    # Set by retention: the end of the grace period.
    delete_after = models.DateTimeField(null=True)
    # Whether `link_targets` says where its symbolic links lead.
    is_traced = models.BooleanField(default=False, db_default=False)

    class Meta:
        indexes = [
            models.Index(fields=["place", "-created_at"], name="copy_by_place"),
            models.Index(fields=["status", "checked_at"], name="copy_by_check"),
            models.Index(
                fields=["status"], condition=models.Q(is_traced=False), name="copy_untraced"
            ),
        ]

    def __str__(self) -> str:
        return self.uri


class LinkTarget(models.Model):
    """A directory that holds files which a copy reaches through a symbolic link."""

    copy = models.ForeignKey(Copy, models.CASCADE, related_name="link_targets")
    # A digest of its path, like a copy's `place`.
    place = models.CharField(max_length=32)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["place", "copy"], name="one_link_target")]


class HostReport(models.Model):
    """What one host found when it checked its shards of a node-local copy."""

    copy = models.ForeignKey(Copy, models.CASCADE, related_name="reports", db_index=False)
    host = models.CharField(max_length=200)
    status = models.CharField(max_length=11, choices=Status.choices)
    findings = models.JSONField(default=list)
    reported_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["copy", "host"], name="one_report_per_host")]


class Hold(models.Model):
    """Keeps retention away from a checkpoint that something is using."""

    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="holds")
    key = models.CharField(max_length=100, db_index=True)
    reason = MaskedCharField(max_length=200)
