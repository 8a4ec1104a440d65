from django.db import models
from django.utils import timezone

from trainkeep_site.core.masking.fields import MaskedJSONField, MaskedTextField


class Job(models.Model):
    """One piece of background work. The row is the truth; a Celery message only names the row."""

    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    kind = models.CharField(max_length=50)
    key = models.CharField(max_length=200, blank=True)
    payload = models.JSONField(default=dict)
    queue = models.CharField(max_length=50, default="default")
    # Only a worker that offers this may claim the job, such as "recipe:llama" or "worker:gpu7".
    needs = models.CharField(max_length=300, blank=True)
    priority = models.BigIntegerField(default=0)
    state = models.CharField(max_length=10, choices=State.choices, default=State.QUEUED)
    created_at = models.DateTimeField(default=timezone.now)
    run_after = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    tries = models.PositiveIntegerField(default=0)
    crashes = models.PositiveIntegerField(default=0)
    worker = models.CharField(max_length=250, blank=True)
    lease_token = models.UUIDField(null=True)
    # While the job is queued, this is the end of its reservation for `worker`.
    lease_until = models.DateTimeField(null=True)
    progress = models.FloatField(null=True)
    note = MaskedTextField(blank=True)

    class Meta:
        db_table = "kb_job"
        constraints = [
            models.UniqueConstraint(
                fields=["kind", "key"],
                condition=models.Q(state="queued"),
                name="one_queued_job_per_key",
            )
        ]
        indexes = [
            models.Index(fields=["state", "queue", "-priority", "id"], name="job_next"),
            models.Index(fields=["key", "kind", "state"], name="job_by_key"),
            models.Index(fields=["worker", "state"], name="job_by_worker"),
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.key}".strip()


class Worker(models.Model):
    """A worker process, as it last announced itself."""

    name = models.CharField(max_length=250, unique=True)
    node = models.CharField(max_length=200)
    version = models.CharField(max_length=50, blank=True)
    queues = models.JSONField(default=list)
    # How many jobs of each category it runs at once, such as {"long": 2}.
    slots = models.JSONField(default=dict)
    devices = models.JSONField(default=list)
    recipes = models.JSONField(default=list)
    # Where its trainkeep.toml is or would be, and what is wrong in it.
    config_path = models.TextField(blank=True)
    config_problems = MaskedJSONField(default=list)
    started_at = models.DateTimeField(default=timezone.now)
    last_seen_at = models.DateTimeField(default=timezone.now)

    class Meta:
        db_table = "kb_worker"

    def __str__(self) -> str:
        return self.name

    @property
    def offers(self) -> list[str]:
        """The values of `Job.needs` that this worker meets."""
        return [f"worker:{self.name}", f"node:{self.node}", *(f"recipe:{r}" for r in self.recipes)]
