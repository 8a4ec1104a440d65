import uuid
from typing import TYPE_CHECKING

from django.db import models

from kb.models.fleet import Node
from kb.models.run import Run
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
        # It never reported its end. `ended_at` is then the start of the next attempt.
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

    queued_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField()
    training_at = models.DateTimeField(null=True)
    last_seen_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    reason = models.CharField(max_length=12, choices=Reason.choices, blank=True)

    # The start as it was reported. `started_at` differs if this contradicts the lineage or the time
    # of receipt.
    reported_started_at = models.DateTimeField(null=True)
    # When the report arrived, by the server's clock. Null for imported history.
    received_at = models.DateTimeField(null=True)
    # The server's clock minus the node's, if the reporter measured that and corrected its times.
    clock_offset_seconds = models.FloatField(null=True)
    # A run-limited token reported on it, so its telemetry excludes no node for other runs.
    limited_token = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["run", "-started_at"], name="attempt_by_run")]

    def __str__(self) -> str:
        return f"attempt started {self.started_at:%Y-%m-%d %H:%M:%S}"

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
