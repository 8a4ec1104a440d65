from django.db import models
from django.utils import timezone

from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField


class Fleet(models.Model):
    """A set of nodes whose faults are counted together."""

    name = models.CharField(max_length=200, unique=True)
    gpus_per_node = models.PositiveSmallIntegerField(default=8)
    ettr_objective = models.FloatField(default=0.95)
    price_per_gpu_hour = models.FloatField(null=True, blank=True)
    currency = models.CharField(max_length=8, default="USD")
    demo = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name


class FleetSize(models.Model):
    """How many nodes a fleet has from a time on. The first entry starts its history.

    The size is an input: nodes that never fail are in no record, yet count for the MTBF.
    """

    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="sizes")
    since = models.DateTimeField()
    nodes = models.PositiveIntegerField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["fleet", "since"], name="one_size_at_a_time")
        ]


class Node(models.Model):
    class State(models.TextChoices):
        IN_SERVICE = "in_service", "In service"
        SPARE = "spare", "Spare"
        SUSPECT = "suspect", "Suspect"
        QUARANTINED = "quarantined", "Quarantined"
        IN_REPAIR = "in_repair", "In repair"
        RETIRED = "retired", "Retired"

    DRAINED_STATES = (State.QUARANTINED, State.IN_REPAIR, State.RETIRED)
    UNFIT_STATES = (State.SUSPECT, *DRAINED_STATES)

    name = models.CharField(max_length=200, unique=True)
    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="nodes")
    # Where it stands and what it is plugged into, or blank. Names count within the node's fleet.
    rack = MaskedCharField(max_length=200, blank=True)
    switch = MaskedCharField(max_length=200, blank=True)
    state = models.CharField(
        max_length=12, choices=State.choices, default=State.IN_SERVICE, db_index=True
    )
    # What an operator chose. `state` equals this, unless an incident keeps the node out of service.
    assigned_state = models.CharField(
        max_length=12, choices=State.choices, default=State.IN_SERVICE
    )
    state_since = models.DateTimeField(default=timezone.now)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name


class NodeAlias(models.Model):
    """The name of a node that was merged into another. Whatever reports it means that one."""

    name = models.CharField(max_length=200, unique=True)
    node = models.ForeignKey(Node, models.CASCADE, related_name="aliases")


class NodeEvent(models.Model):
    """A change of a node's state, and the outcome of the operator's command for it, if any."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    previous_state = models.CharField(max_length=12, choices=Node.State.choices)
    state = models.CharField(max_length=12, choices=Node.State.choices)
    reason = MaskedTextField(blank=True)
    actor = models.CharField(max_length=200, blank=True)
    incident = models.ForeignKey("Incident", models.SET_NULL, null=True, related_name="+")
    # The name of a configured node command. Its success is null until it has run.
    command = models.CharField(max_length=20, blank=True)
    command_succeeded = models.BooleanField(null=True)
    command_output = MaskedTextField(blank=True)


class NodeCheck(models.Model):
    """The result of testing a node. A pass bounds how far back silent corruption can reach."""

    class Kind(models.TextChoices):
        SELFCHECK = "selfcheck", "Self-check"
        DOUBLE_RUN = "double_run", "Double-run"
        MANUAL = "manual", "Manual"

    node = models.ForeignKey(Node, models.CASCADE, related_name="checks")
    kind = models.CharField(max_length=12, choices=Kind.choices)
    checked_at = models.DateTimeField(default=timezone.now)
    # Null when the check could not decide, for instance with no peer to compare with.
    passed = models.BooleanField(null=True)
    summary = MaskedTextField(blank=True)
    details = MaskedJSONField(default=dict)
    actor = models.CharField(max_length=200, blank=True)

    class Meta:
        indexes = [models.Index(fields=["node", "-checked_at"], name="check_by_node")]
