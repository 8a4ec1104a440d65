import uuid

from django.db import models
from django.utils import timezone

from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident


class Swap(models.Model):
    """A spare went into service in a node's place: for an incident, or else in rotation."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="swaps")
    incident = models.ForeignKey(Incident, models.CASCADE, null=True, related_name="swaps")
    node = models.ForeignKey(Node, models.CASCADE, related_name="+")
    spare = models.ForeignKey(Node, models.CASCADE, related_name="+")
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=200)

    class Meta:
        db_table = "workers_swap"
