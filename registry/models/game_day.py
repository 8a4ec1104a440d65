import uuid

from django.db import models
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField


class GameDay(models.Model):
    """A day on which faults are caused on purpose, to test detection and recovery."""

    class Status(models.TextChoices):
        PLANNED = "planned"
        RUNNING = "running"
        PASSED = "passed"
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.PLANNED, Status.RUNNING)
    HELD = (Status.PASSED, Status.FAILED)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="game_days")
    # The job that will be broken.
    run = models.ForeignKey(Run, models.CASCADE, related_name="game_days")
    title = MaskedCharField(max_length=200)
    notes = MaskedTextField(blank=True)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLANNED)
    planned_for = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)
    # Whether the job ended with the weights of one that was never interrupted, where that is known.
    weights_match = models.BooleanField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200)

    class Meta:
        db_table = "workers_gameday"

    def __str__(self) -> str:
        return self.title


class Scenario(models.Model):
    """One fault of a game day, and its score."""

    class Kind(models.TextChoices):
        KILL_NODE = "kill_node", "Kill a node"
        CUT_LINK = "cut_link", "Cut a link"
        SLOW_NODE = "slow_node", "Slow a node"
        INJECT_SDC = "inject_sdc", "Inject silent data corruption"

    game_day = models.ForeignKey(GameDay, models.CASCADE, related_name="scenarios")
    kind = models.CharField(max_length=12, choices=Kind)
    status = models.CharField(max_length=10, choices=GameDay.Status, default=GameDay.Status.PLANNED)
    node = models.CharField(max_length=200, blank=True)
    injected_at = models.DateTimeField(null=True)
    injected_by = models.CharField(max_length=200, blank=True)
    # Whether a worker caused the fault with the operator's command, and what that printed.
    by_command = models.BooleanField(default=False)
    command_output = MaskedTextField(blank=True)

    incident = models.ForeignKey(Incident, models.SET_NULL, null=True, related_name="scenarios")
    detection_seconds = models.FloatField(null=True)
    detection_budget_seconds = models.FloatField(null=True)
    recovery_seconds = models.FloatField(null=True)
    recovery_budget_seconds = models.FloatField(null=True)
    rollback_correct = models.BooleanField(null=True)
    rollback_detail = MaskedTextField(blank=True)
    # Why it failed, a sentence each.
    problems = MaskedJSONField(default=list)
    scored_at = models.DateTimeField(null=True)

    class Meta:
        db_table = "workers_scenario"
        ordering = ["id"]
        constraints = [
            models.UniqueConstraint(fields=["game_day", "kind"], name="scenario_once_a_day")
        ]

    def __str__(self) -> str:
        return self.get_kind_display()


class Claim(models.Model):
    """An incident that a scenario caused. Derived by `registry.game_days.claims`."""

    incident = models.OneToOneField(
        Incident, models.CASCADE, primary_key=True, related_name="claim"
    )
    scenario = models.ForeignKey(Scenario, models.CASCADE, related_name="claims")
    # The claim is what marked the incident as a game day's, so the mark goes when the claim does.
    marked = models.BooleanField()
