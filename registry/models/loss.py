import uuid

from django.db import models
from django.utils import timezone

from kb.models.incident import Incident
from registry.models.attempt import Attempt
from trainkeep_site.core.masking.fields import MaskedCharField


class LossCurve(models.Model):
    """An attempt's loss and gradient norm. Its size does not grow with the number of steps."""

    attempt = models.OneToOneField(
        Attempt, models.CASCADE, primary_key=True, related_name="loss_curve"
    )
    # How many steps make a point. It doubles whenever the curve is full.
    stride = models.PositiveBigIntegerField(default=1)
    # [last step, loss, gradient norm], each of the two as [count, mean, highest] or null.
    points = models.JSONField(default=list)


class LossChange(models.Model):
    """A divergence that a guard found, or a change of the loss that the script announced."""

    class Kind(models.TextChoices):
        DIVERGENCE = "divergence"
        ANNOUNCED = "announced"

    class Outcome(models.TextChoices):
        CAME_BACK = "came_back", "The loss came back"
        SETTLED = "settled", "The loss fell steadily from its new level"
        ANNOUNCED = "announced", "The script announced the change"
        REPEATED = "repeated", "It came again after a rollback, and is the new baseline"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="loss_changes")
    kind = models.CharField(max_length=10, choices=Kind.choices)
    title = MaskedCharField(max_length=500)
    # Where it began, and where it was found or announced.
    onset_step = models.BigIntegerField()
    step = models.BigIntegerField()
    # The guard was armed, and stopped the job.
    has_stopped = models.BooleanField(default=False)
    incident = models.ForeignKey(Incident, models.CASCADE, null=True, related_name="loss_changes")
    # What the trainer said became of it. Blank while it has said nothing.
    reported_outcome = models.CharField(max_length=10, choices=Outcome.choices, blank=True)
    accepted_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    @property
    def outcome(self) -> str:
        """Whoever dismisses its incident, or takes its taint off, has accepted it too."""
        incident = self.incident
        if self.accepted_by or (incident and incident.status == Incident.Status.DISMISSED):
            return "accepted"
        is_lifted = incident is not None and incident.taints_nothing
        return self.reported_outcome or ("accepted" if is_lifted else "")

    @property
    def may_be_accepted(self) -> bool:
        """Whether it still taints, or keeps a checkpoint from retention."""
        standing = ("", self.Outcome.SETTLED, self.Outcome.REPEATED)
        incident = self.incident
        if incident is None or self.outcome == "accepted":
            return False
        return self.outcome in standing or not incident.taints_nothing
