import json
import uuid
import zlib
from typing import Any

from django.db import models
from django.utils import timezone

from kb.models.fleet import Node, NodeCheck
from kb.models.incident import Incident
from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Copy
from trainkeep_site.core.masking.fields import MaskedJSONField, MaskedTextField


def pack(document: Any) -> bytes:
    """Records repeat each tensor's name many times, so they shrink well."""
    return zlib.compress(json.dumps(document).encode(), 1)


def unpack(data: bytes | memoryview) -> Any:
    return json.loads(zlib.decompress(data))


class DrillStatus(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    CANCELLED = "cancelled"


UNFINISHED = (DrillStatus.QUEUED, DrillStatus.RUNNING)


class Witness(models.Model):
    """What the real run did in the steps after it saved a checkpoint."""

    checkpoint = models.OneToOneField(
        Checkpoint, models.CASCADE, primary_key=True, related_name="witness"
    )
    steps = models.PositiveSmallIntegerField()
    packed = models.BinaryField()


class ResumeCheck(models.Model):
    """How an attempt's resume compared with the witness of the checkpoint that it loaded."""

    class Status(models.TextChoices):
        MATCHED = "matched", "Matched"
        PARTIAL = "partial", "Matched in part"
        CHANGED = "changed", "Went on with changes"
        MISMATCH = "mismatch", "Not exact"
        UNCHECKED = "unchecked", "Not checked"

    attempt = models.OneToOneField(
        Attempt, models.CASCADE, primary_key=True, related_name="resume_check"
    )
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="resume_checks")
    # The names of parts, [{part, message, proven}] and [{part, message}].
    matched = MaskedJSONField(default=list)
    differences = MaskedJSONField(default=list)
    unchecked = MaskedJSONField(default=list)
    steps = models.PositiveSmallIntegerField(default=0)
    has_stopped = models.BooleanField(default=False)
    seconds = models.FloatField(default=0)
    checked_at = models.DateTimeField(default=timezone.now)

    @property
    def status(self) -> Status:
        if any(each["proven"] for each in self.differences):
            return self.Status.MISMATCH
        if self.differences:
            return self.Status.CHANGED
        if not self.matched:
            return self.Status.UNCHECKED
        # The data and the generators are compared only in a step.
        return self.Status.PARTIAL if self.unchecked or not self.steps else self.Status.MATCHED


class Bisection(models.Model):
    """A search of a run's lineage for the first checkpoint that does not replay."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="bisections")
    recipe = models.CharField(max_length=200)
    # `failed` means that such a checkpoint was found.
    status = models.CharField(max_length=12, choices=DrillStatus, default=DrillStatus.RUNNING)
    summary = MaskedTextField(blank=True)
    # Checkpoint ids, oldest first.
    candidates = models.JSONField(default=list)
    last_good = models.ForeignKey(Checkpoint, models.SET_NULL, null=True, related_name="+")
    first_bad = models.ForeignKey(Checkpoint, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200, blank=True)
    finished_at = models.DateTimeField(null=True)

    drills: "models.Manager[Drill]"


class Drill(models.Model):
    """One test of a checkpoint: load it, resume from it, or run the same steps twice."""

    class Kind(models.TextChoices):
        LOAD = "load", "Load drill"
        RESUME = "resume", "Resume drill"
        DOUBLE_RUN = "double_run", "Double-run"

    class Trigger(models.TextChoices):
        MANUAL = "manual"
        SCHEDULE = "schedule"
        BISECTION = "bisection"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="drills", db_index=False)
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="drills")
    copy = models.ForeignKey(Copy, models.SET_NULL, null=True, related_name="+")
    kind = models.CharField(max_length=10, choices=Kind)
    recipe = models.CharField(max_length=200, blank=True)
    trigger = models.CharField(max_length=10, choices=Trigger, default=Trigger.MANUAL)
    # The seed with which a schedule drew this checkpoint.
    seed = models.BigIntegerField(null=True)
    bisection = models.ForeignKey(Bisection, models.CASCADE, null=True, related_name="drills")
    injection = models.JSONField(null=True)

    status = models.CharField(max_length=12, choices=DrillStatus, default=DrillStatus.QUEUED)
    code = models.CharField(max_length=30, blank=True)
    summary = MaskedTextField(blank=True)
    result = MaskedJSONField(default=dict)
    # Of the first run.
    worker = models.CharField(max_length=250, blank=True)
    device = models.CharField(max_length=50, blank=True)
    timings = models.JSONField(default=dict)
    incident = models.ForeignKey(Incident, models.SET_NULL, null=True, related_name="drills")
    # A failure that keeps its checkpoint out of resume, until a pass or an operator clears it.
    standing = models.BooleanField(default=False)
    # How a standing failure was lifted.
    cleared = MaskedTextField(blank=True)

    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200, blank=True)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    runs: "models.Manager[DrillRun]"

    class Meta:
        indexes = [
            models.Index(fields=["run", "-created_at"], name="drill_by_run"),
            models.Index(fields=["-created_at"], name="drill_by_time"),
            models.Index(fields=["status", "-created_at"], name="drill_by_status"),
        ]

    def __str__(self) -> str:
        return f"{self.Kind(self.kind).label} of {self.checkpoint}"

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def outcome(self) -> str:
        """Its status as people are shown it: a failure may be `cleared`, and a pass `partial`."""
        if self.status == DrillStatus.FAILED and self.cleared:
            return "cleared"
        is_partial = self.status == DrillStatus.PASSED and self.code in ("no_witness", "partial")
        return "partial" if is_partial else self.status


class DrillRun(models.Model):
    """One start of a drill's recipe, or of its loader."""

    drill = models.ForeignKey(Drill, models.CASCADE, related_name="runs", db_index=False)
    number = models.PositiveSmallIntegerField()
    worker = models.CharField(max_length=250)
    device = models.CharField(max_length=50)
    nodes = models.JSONField(default=list)
    fingerprint = MaskedJSONField(default=dict)
    timings = models.JSONField(default=dict)
    # The bit that was flipped on request.
    injected = models.JSONField(null=True)
    log = MaskedTextField(blank=True)

    ranks: "models.Manager[RankRecord]"

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["drill", "number"], name="drill_run_once")]


class RankRecord(models.Model):
    """What one rank recorded, kept until the verdict: the next run may be on another worker."""

    run = models.ForeignKey(DrillRun, models.CASCADE, related_name="ranks")
    rank = models.PositiveIntegerField()
    packed = models.BinaryField()
    sketches = models.BinaryField()

    class Meta:
        ordering = ["rank"]


class DrillSchedule(models.Model):
    """When a run is drilled. An interval of 0 days turns that kind off."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="drill_schedule")
    recipe = models.CharField(max_length=200, blank=True)
    every_days = models.PositiveIntegerField(default=30)
    double_run_every_days = models.PositiveIntegerField(default=30)
    # How many checkpoints are drawn from each tier.
    sample = models.PositiveSmallIntegerField(default=1)
    next_drill_at = models.DateTimeField(null=True)
    next_double_run_at = models.DateTimeField(null=True)
    # When a load or resume drill last passed or failed, and when the run becomes overdue for one.
    last_drilled_at = models.DateTimeField(null=True)
    overdue_at = models.DateTimeField(null=True)
    # When a resume drill or a double-run was due and no worker had a recipe for it, until one runs.
    resume_skipped_at = models.DateTimeField(null=True)
    double_run_skipped_at = models.DateTimeField(null=True)


class SelfCheck(models.Model):
    """One report of `trainkeep selfcheck`, and the entry that it made on the node's record."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    entry = models.OneToOneField(NodeCheck, models.CASCADE, related_name="selfcheck")


class DeviceResult(models.Model):
    """A device's latest self-check under one fingerprint, for others to be compared with."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="device_results")
    # A GPU's UUID, which follows it to another node; else the node's and the device's names.
    identity = models.CharField(max_length=300)
    fingerprint = models.CharField(max_length=32)
    digests = models.JSONField()
    passed = models.BooleanField(null=True)
    selfcheck = models.ForeignKey(SelfCheck, models.CASCADE, related_name="results")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["fingerprint", "identity"], name="one_result_per_device"
            )
        ]
