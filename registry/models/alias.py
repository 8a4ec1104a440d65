from django.db import models
from django.utils import timezone

from kb.models.run import Run
from registry.models.checkpoint import Checkpoint
from trainkeep.api.metrics import MAX_NAME_LENGTH
from trainkeep_site.core.masking.fields import MaskedTextField


class Mode(models.TextChoices):
    MIN = "min", "Lowest"
    MAX = "max", "Highest"


class Alias(models.Model):
    """A name for one of a run's checkpoints. A built-in alias has a row once it has named one."""

    class Kind(models.TextChoices):
        MANUAL = "manual", "Set by hand"
        METRIC = "metric", "Follows a metric"
        LATEST = "latest", "The newest safe checkpoint"
        FINAL = "final", "The last checkpoint of the completed run"

    BUILT_IN = (Kind.LATEST.value, Kind.FINAL.value)

    run = models.ForeignKey(Run, models.CASCADE, related_name="aliases", db_index=False)
    name = models.CharField(max_length=100)
    kind = models.CharField(max_length=6, choices=Kind.choices)
    metric = models.CharField(max_length=MAX_NAME_LENGTH, blank=True)
    mode = models.CharField(max_length=3, choices=Mode.choices, blank=True)
    # The choice, if it was set by hand. Otherwise where it was last seen, to notice that it moved.
    checkpoint = models.ForeignKey(Checkpoint, models.SET_NULL, null=True, related_name="aliases")
    # Why it cannot give the one checkpoint that it names, as people were last told.
    problem = MaskedTextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="alias_once_per_run")]

    def __str__(self) -> str:
        return f"{self.run.name}@{self.name}"

    @property
    def rule(self) -> str:
        if self.kind == self.Kind.METRIC:
            return f"{Mode(self.mode).label} {self.metric}"
        return self.Kind(self.kind).label


class AliasChange(models.Model):
    """One entry of an alias's history, which outlasts the alias."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="alias_changes", db_index=False)
    alias = models.CharField(max_length=100)
    # What it named from then on.
    checkpoint = models.ForeignKey(
        Checkpoint, models.SET_NULL, null=True, related_name="alias_changes"
    )
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=200)
    text = MaskedTextField()

    class Meta:
        indexes = [models.Index(fields=["run", "alias", "-id"], name="alias_change_by_alias")]
