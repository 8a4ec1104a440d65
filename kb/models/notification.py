import uuid

from django.db import models
from django.utils import timezone

from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField


class Severity(models.TextChoices):
    """In rising order."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"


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
    # Names, or patterns such as `llama-*`. Empty for all.
    fleets = models.JSONField(default=list, blank=True)
    runs = models.JSONField(default=list, blank=True)
    # The least that it is sent.
    severity = models.CharField(max_length=10, choices=Severity, default=Severity.INFO)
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
    severity = models.CharField(max_length=10, choices=Severity, default=Severity.INFO)
    # Notifications with one subject are one alert on a pager.
    subject = models.CharField(max_length=350, blank=True, db_index=True)
    title = MaskedCharField(max_length=600)
    text = MaskedTextField(blank=True)
    path = models.TextField(blank=True)
    data = MaskedJSONField(default=dict)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["event", "key"], name="notified_once")]

    @property
    def sending_id(self) -> str:
        """The same on every try, so that a repeat can be dropped, and another for each update."""
        revision = self.data.get("revision")
        return f"{self.id}-{revision}" if revision else str(self.id)


class Delivery(models.Model):
    """One notification on its way to one channel."""

    class State(models.TextChoices):
        PENDING = "pending"
        SENT = "sent"
        FAILED = "failed"
        SKIPPED = "skipped"

    class Action(models.TextChoices):
        """Only a pager is sent anything but the first."""

        TRIGGER = "trigger"
        ACKNOWLEDGE = "acknowledge"
        RESOLVE = "resolve"

    notification = models.ForeignKey(Notification, models.CASCADE, related_name="deliveries")
    channel = models.ForeignKey(Channel, models.CASCADE, related_name="deliveries")
    action = models.CharField(max_length=12, choices=Action, default=Action.TRIGGER)
    state = models.CharField(max_length=10, choices=State.choices, default=State.PENDING)
    tries = models.PositiveIntegerField(default=0)
    error = MaskedTextField(blank=True)
    tried_at = models.DateTimeField(null=True)
