from django.db import models
from django.utils import timezone

from kb.models.fleet import Fleet
from trainkeep_site.core.masking.fields import MaskedTextField


class Run(models.Model):
    """One training job, through all of its starts and stops."""

    name = models.CharField(max_length=200, unique=True)
    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="runs")
    description = MaskedTextField(blank=True)
    demo = models.BooleanField(default=False)
    # A job started only to be broken. It stays out of the fleet's metrics.
    game_day = models.BooleanField(default=False)
    # While it is set, the run has no scheduled drills, no scrubs and no alerts.
    archived_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name
