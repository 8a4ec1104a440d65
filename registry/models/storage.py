import uuid

from django.db import models
from django.utils import timezone

from kb.models.run import Run
from trainkeep_site.core.masking.fields import MaskedTextField


class Relocation(models.Model):
    """A report that a run's files were moved. It takes effect once their digests are checked."""

    class State(models.TextChoices):
        CHECKING = "checking"
        DONE = "done"
        FAILED = "failed"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="relocations")
    old_prefix = models.TextField()
    new_prefix = models.TextField()
    status = models.CharField(max_length=8, choices=State.choices, default=State.CHECKING)
    summary = MaskedTextField(blank=True)
    moved = models.PositiveIntegerField(default=0)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200)
    finished_at = models.DateTimeField(null=True)


class PlanSummary(models.Model):
    """What a run's retention plan would free, as a worker last found, for lists of many runs."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="plan_summary")
    freeable_bytes = models.BigIntegerField()
    planned_at = models.DateTimeField()
