from django.db import models

from kb.models.incident import Incident


class Assignment(models.Model):
    """Who has an incident in hand."""

    incident = models.OneToOneField(
        Incident, models.CASCADE, primary_key=True, related_name="assignment"
    )
    # A user's name, or that of the token that acknowledged it.
    owner = models.CharField(max_length=200, blank=True)
    acknowledged_at = models.DateTimeField(null=True, blank=True)
    acknowledged_by = models.CharField(max_length=200, blank=True)
