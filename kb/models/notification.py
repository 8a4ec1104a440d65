import uuid

from django.db import models
from django.utils import timezone

from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField


class Channel(models.Model):
    """Somewhere that notifications are sent."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    name = models.CharField(max_length=200, unique=True)
    # A key of `kb.notifications.transports.TRANSPORTS`.
    kind = models.CharField(max_length=10)
    # A URL, which is itself a secret, or e-mail addresses with commas between them.
    target = models.TextField()
    secret = models.CharField(max_length=200, blank=True)
    # Empty for every event, those of later releases included.
    events = models.JSONField(default=list, blank=True)
    enabled = models.BooleanField(default=True)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200, blank=True)

    def __str__(self) -> str:
        return self.name


class Notification(models.Model):
    """Something that people were told, kept so that they are told only once."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    event = models.CharField(max_length=40)
    key = models.CharField(max_length=300)
    title = MaskedCharField(max_length=600)
    text = MaskedTextField(blank=True)
    path = models.TextField(blank=True)
    data = MaskedJSONField(default=dict)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["event", "key"], name="notified_once")]


class Delivery(models.Model):
    """One notification on its way to one channel."""

    class State(models.TextChoices):
        PENDING = "pending"
        SENT = "sent"
        FAILED = "failed"

    notification = models.ForeignKey(Notification, models.CASCADE, related_name="deliveries")
    channel = models.ForeignKey(Channel, models.CASCADE, related_name="deliveries")
    state = models.CharField(max_length=10, choices=State.choices, default=State.PENDING)
    tries = models.PositiveIntegerField(default=0)
    error = MaskedTextField(blank=True)
    tried_at = models.DateTimeField(null=True)
