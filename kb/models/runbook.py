from django.db import models
from django.utils import timezone

from trainkeep.causes import CAUSES
from trainkeep_site.core.masking.fields import MaskedTextField


class Runbook(models.Model):
    """One revision of what to do about a cause. The highest version is in force."""

    cause = models.CharField(max_length=20, choices=CAUSES)
    # 0 is the text that ships with trainkeep, which has no row.
    version = models.PositiveIntegerField()
    text = MaskedTextField()
    author = models.CharField(max_length=200, blank=True)
    saved_at = models.DateTimeField(default=timezone.now, null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cause", "version"], name="runbook_version_once")
        ]
