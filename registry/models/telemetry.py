import uuid

from django.db import models
from django.utils import timezone

from kb.models.incident import Incident
from registry.models.attempt import Attempt


class Heartbeat(models.Model):
    """The latest heartbeat of an attempt.

    An attempt that never sent one is not watched for hangs.
    """

    class Phase(models.TextChoices):
        STARTUP = "startup"
        TRAINING = "training"
        SAVING = "saving"
        EVALUATING = "evaluating"
        # Seen from outside the trainer, where a save looks like silence.
        RUNNING = "running"

    attempt = models.OneToOneField(
        Attempt, models.CASCADE, primary_key=True, related_name="heartbeat"
    )
    phase = models.CharField(max_length=10, choices=Phase.choices)
    step = models.BigIntegerField(null=True)
    # By the trainer's clock and by ours. They lie far apart for a batch that waited in a spool.
    sent_at = models.DateTimeField()
    received_at = models.DateTimeField()
    # How long its latest steps took. Zero before it has reported one.
    step_seconds = models.FloatField(default=0)
    # The incident filed for the present silence.
    hang = models.ForeignKey(Incident, models.SET_NULL, null=True, related_name="+")


class TelemetryBatch(models.Model):
    """Step times that wait to be rolled up. The bare id is kept for a day, to know a repeat."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="telemetry_batches")
    sent_at = models.DateTimeField()
    received_at = models.DateTimeField(default=timezone.now, db_index=True)
    ranks = models.JSONField(null=True)

    class Meta:
        indexes = [
            models.Index(
                fields=["attempt", "sent_at"],
                condition=models.Q(ranks__isnull=False),
                name="batch_waiting",
            )
        ]


class StepTimes(models.Model):
    """An attempt's telemetry, rolled up. Its size does not grow with the number of steps."""

    attempt = models.OneToOneField(
        Attempt, models.CASCADE, primary_key=True, related_name="step_times"
    )
    # [{rank, node, compute_seconds, data_wait_seconds, ratio}] of the last rounds, slowest first.
    ranks = models.JSONField(default=list)
    rank_count = models.PositiveIntegerField(default=0)
    # [{at, step, median_seconds, slowest_seconds, data_wait_seconds}] over the whole attempt.
    series = models.JSONField(default=list)
    # The roll-up's working state. It is dropped a while after the attempt falls silent.
    working = models.JSONField(null=True)
    updated_at = models.DateTimeField(default=timezone.now)


class Uptime(models.Model):
    """The latest unbroken period in which a web process could have received a heartbeat."""

    since = models.DateTimeField()
    until = models.DateTimeField()
