from django.db import models

from kb.models.incident import Incident
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint


class TaintScope(models.Model):
    """How far a standing `sdc` or `numerics` incident reaches. Derived by `registry.taint`."""

    class Approval(models.TextChoices):
        NOT_NEEDED = "not_needed", "Not needed"
        WAITING = "waiting", "Waiting for a person"
        CONFIRMED = "confirmed"

    incident = models.OneToOneField(
        Incident, models.CASCADE, primary_key=True, related_name="taint_scope"
    )
    faulty_attempt = models.ForeignKey(Attempt, models.SET_NULL, null=True, related_name="+")
    # trainkeep raised the incident itself, so its rollback is limited until someone confirms it.
    automatic = models.BooleanField(default=False)
    approval = models.CharField(
        max_length=10, choices=Approval.choices, default=Approval.NOT_NEEDED, db_index=True
    )
    confirmed_by = models.CharField(max_length=200, blank=True)
    checkpoint_count = models.PositiveIntegerField(default=0)
    gpu_hours = models.FloatField(default=0)
    rollback_hours = models.FloatField(default=0)
    runs = models.JSONField(default=list)

    @property
    def unconfirmed(self) -> bool:
        return self.automatic and self.approval != self.Approval.CONFIRMED


class Exposure(models.Model):
    """An attempt whose next checkpoint an incident may taint: see `registry.rules.taint`."""

    scope = models.ForeignKey(TaintScope, models.CASCADE, related_name="exposures")
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="exposures")
    taints_from = models.DateTimeField(null=True)
    lost_hours = models.FloatField(default=0)


class Taint(models.Model):
    """One reason why a checkpoint is tainted."""

    incident = models.ForeignKey(Incident, models.CASCADE, related_name="taints", db_index=False)
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="taints")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["incident", "checkpoint"], name="one_taint_per_pair")
        ]


class PendingDerivation(models.Model):
    """A migration adds a row when the rules change, to have lineage and taint derived anew."""
