import uuid
from datetime import datetime
from typing import TYPE_CHECKING

from django.db import models

from kb.models.fleet import Node
from kb.models.imports import ImportBatch, WithoutHidden
from kb.models.run import Run
from registry.models.slurm import Allocation
from trainkeep_site.core.masking.fields import MaskedJSONField

if TYPE_CHECKING:
    from registry.models.checkpoint import Checkpoint


class Attempt(models.Model):
    """One stretch of a run between a start and a stop."""

    class Reason(models.TextChoices):
        COMPLETED = "completed"
        TIME_LIMIT = "time_limit"
        PREEMPTED = "preempted"
        CANCELLED = "cancelled"
        FAILED = "failed"
        # Nobody knows why it ended. If it reported no end, `ended_at` is the next attempt's start.
        LOST = "lost"

    FAILURES = (Reason.FAILED, Reason.LOST)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts", db_index=False)
    # Made by the registry to hold checkpoints that were saved outside any reported attempt.
    implicit = models.BooleanField(default=False)
    parent: "models.ForeignKey[Checkpoint | None, Checkpoint | None]" = models.ForeignKey(
        "registry.Checkpoint", models.SET_NULL, null=True, related_name="children"
    )
    # The parent gave weights only: it passes on taint, but is no resume point.
    weights_only = models.BooleanField(default=False)
    nodes: "models.ManyToManyField[Node, AttemptNode]" = models.ManyToManyField(
        Node, through="AttemptNode", related_name="attempts"
    )
    node_count = models.PositiveIntegerField(default=0)
    gpus = models.PositiveIntegerField(null=True)
    world_size = models.PositiveIntegerField(null=True)
    environment = MaskedJSONField(default=dict)

    # Slurm's id of its job and, for a task of an array, the array's name for it, such as `12_3`.
    job_id = models.CharField(max_length=40, null=True, db_index=True)
    array_task = models.CharField(max_length=40, null=True, db_index=True)
    allocation = models.ForeignKey(Allocation, models.SET_NULL, null=True, related_name="attempts")

    queued_at = models.DateTimeField(null=True)
    # When it got its nodes. The time from then to `started_at` is part of its start-up.
    allocated_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField()
    training_at = models.DateTimeField(null=True)
    last_seen_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    reason = models.CharField(max_length=12, choices=Reason.choices, blank=True)

    # The start as it was reported. `started_at` differs if this contradicts the lineage or the time
    # of receipt.
    reported_started_at = models.DateTimeField(null=True)
    # The end as the job reported it. `ended_at` and `reason` differ where its allocation says more.
    reported_ended_at = models.DateTimeField(null=True)
    reported_reason = models.CharField(max_length=12, choices=Reason.choices, blank=True)
    # When the report arrived, by the server's clock. Null for imported history.
    received_at = models.DateTimeField(null=True)
    # The server's clock minus the node's, if the reporter measured that and corrected its times.
    clock_offset_seconds = models.FloatField(null=True)
    # A run-limited token reported on it, so its telemetry excludes no node for other runs.
    limited_token = models.BooleanField(default=False)
    import_batch = models.ForeignKey(ImportBatch, models.PROTECT, null=True, related_name="+")

    objects = WithoutHidden["Attempt"]()

    class Meta:
        indexes = [models.Index(fields=["run", "-started_at"], name="attempt_by_run")]

    def __str__(self) -> str:
        return f"attempt started {self.started_at:%Y-%m-%d %H:%M:%S}"

    @property
    def has_known_end(self) -> bool:
        """Whether it has ended, at a time that is not merely the start of the next attempt."""
        is_assumed = self.reason == self.Reason.LOST and self.reported_ended_at is None
        return self.ended_at is not None and not is_assumed

    @property
    def is_imported(self) -> bool:
        return self.received_at is None and "imported_from" in self.environment

    def took_over_at(self, earlier: "Attempt | None") -> datetime | None:
        """When an earlier attempt of the same job left the nodes to this one, if that is known."""
        if earlier and earlier.has_known_end and earlier.ended_at:
            return earlier.ended_at if earlier.ended_at <= self.started_at else None
        return None

    def gpu_count(self, gpus_per_node: int) -> int:
        """The GPUs that it held: as reported, else those of its nodes."""
        return self.gpus or max(self.node_count, 1) * gpus_per_node


class AttemptNode(models.Model):
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="node_links", db_index=False)
    node = models.ForeignKey(Node, models.CASCADE, related_name="attempt_links")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["attempt", "node"], name="node_once_per_attempt")
        ]
