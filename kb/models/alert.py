from django.db import models

from kb.models.incident import Incident
from trainkeep_site.core.masking.fields import MaskedJSONField


class Alert(models.Model):
    """One firing of an Alertmanager alert, and the incident that it became part of."""

    # A digest of its fingerprint and its start, since a later firing has the same fingerprint.
    key = models.CharField(max_length=100, primary_key=True)
    incident = models.ForeignKey(Incident, models.CASCADE, related_name="alerts")
    name = models.CharField(max_length=200)
    host = models.CharField(max_length=200, blank=True)
    labels = MaskedJSONField(default=dict)
    started_at = models.DateTimeField()
    resolved_at = models.DateTimeField(null=True, blank=True)
    # False for an alert about an event, such as an Xid, which ends whether or not all is well.
    ends_fault = models.BooleanField(default=True)

    class Meta:
        indexes = [
            models.Index(fields=["name", "-started_at"], name="alert_by_name"),
            models.Index(fields=["incident", "host"], name="alert_by_host"),
            models.Index(fields=["incident", "resolved_at"], name="alert_by_end"),
        ]
