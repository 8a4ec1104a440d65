import uuid

from django.db import models
from django.utils import timezone

from kb.models.incident import Incident
from trainkeep.causes import CAUSES
from trainkeep_site.core.masking.fields import MaskedTextField


class UserSignature(models.Model):
    """A pattern for a line of a log, and the cause that such a line shows."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    # Also the title of the diagnoses that it gives.
    name = models.CharField(max_length=150, unique=True)
    pattern = models.TextField()
    cause = models.CharField(max_length=20, choices=CAUSES)
    advice = MaskedTextField(blank=True)
    enabled = models.BooleanField(default=True)
    # The incident whose evidence it was taken from.
    incident = models.ForeignKey(
        Incident, models.SET_NULL, null=True, blank=True, related_name="user_signatures"
    )
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name
