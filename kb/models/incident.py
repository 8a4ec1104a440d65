import uuid

from django.db import models
from django.utils import timezone

from kb.models.fleet import Fleet, Node
from kb.models.imports import ImportBatch, WithoutHidden, WithoutHiddenIncidents
from kb.models.run import Run
from trainkeep.causes import CAUSES
from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField, MaskedTextField

# Incidents of which someone wrote down what resolved them.
EXPLAINED = models.Q(recovery_action__gt="")


class Incident(models.Model):
    """A fault or a stop: of a run, of some nodes, or of both."""

    class Kind(models.TextChoices):
        UNPLANNED = "unplanned"
        PLANNED = "planned"
        MANUAL = "manual"

    class Status(models.TextChoices):
        OPEN = "open"
        RESOLVED = "resolved"
        DISMISSED = "dismissed"
        MERGED = "merged"

    class Source(models.TextChoices):
        MANUAL = "manual", "A person"
        API = "api", "The API"
        CRASH = "crash", "A crash report"
        ATTEMPT = "attempt", "A failed attempt"
        GUARD = "guard", "A training guard"
        ALERT = "alert", "An alert"
        HEARTBEAT = "heartbeat", "A lost heartbeat"
        SCHEDULER = "scheduler", "Slurm's accounting"
        OUTAGE = "outage", "A node's state in Slurm"
        TELEMETRY = "telemetry", "Step times"
        DRILL = "drill", "A drill"
        DOUBLE_RUN = "double_run", "A double-run"
        SELFCHECK = "selfcheck", "A self-check"
        IMPORT = "import", "An import"
        REPAIR = "repair", "A node sent to repair"

    class Remedy(models.TextChoices):
        RESTART = "restart", "Restarted as it was"
        ROLLBACK = "rollback", "Rolled back"
        SWAP = "swap", "Swapped the node"
        REROUTE = "reroute", "Rerouted around it"
        DEGRADE = "degrade", "Went on with fewer nodes"
        FIX = "fix", "Fixed the cause"

    FOUND_BESIDE_THE_JOB = (
        Source.TELEMETRY,
        Source.DRILL,
        Source.DOUBLE_RUN,
        Source.SELFCHECK,
        Source.REPAIR,
    )
    # Dismissed and merged incidents stay on record, but do not affect taint, nodes or metrics.
    STANDING = (Status.OPEN, Status.RESOLVED)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    title = MaskedCharField(max_length=500)
    kind = models.CharField(max_length=10, choices=Kind.choices, default=Kind.UNPLANNED)
    cause = models.CharField(max_length=20, choices=CAUSES, default="unknown")
    status = models.CharField(max_length=10, choices=Status.choices, default=Status.OPEN)
    source = models.CharField(max_length=12, choices=Source.choices, default=Source.API)
    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="incidents")
    run = models.ForeignKey(Run, models.CASCADE, null=True, blank=True, related_name="incidents")
    # Attempts belong to the registry, so this is no foreign key.
    attempt_id = models.UUIDField(null=True, blank=True)
    # Nobody named that attempt: it only seemed to be running. Taint does not rely on it.
    attempt_inferred = models.BooleanField(default=False)
    step = models.BigIntegerField(null=True, blank=True)
    nodes: "models.ManyToManyField[Node, IncidentNode]" = models.ManyToManyField(
        Node, through="IncidentNode", related_name="incidents"
    )

    occurred_at = models.DateTimeField()
    detected_at = models.DateTimeField(null=True, blank=True)
    localized_at = models.DateTimeField(null=True, blank=True)
    restarted_at = models.DateTimeField(null=True, blank=True)
    recovered_at = models.DateTimeField(null=True, blank=True)
    suspect_since = models.DateTimeField(null=True, blank=True)
    suspect_until = models.DateTimeField(null=True, blank=True)
    # An `sdc` or `numerics` incident that is only on record, such as a loss spike that passed.
    taints_nothing = models.BooleanField(default=False)
    # The names of the only runs that it may affect, until on-call confirms it. Null for any run.
    limited_to_runs = models.JSONField(null=True, blank=True)

    root_cause = MaskedTextField(blank=True)
    recovery_action = MaskedTextField(blank=True)
    remedy = models.CharField(max_length=10, choices=Remedy.choices, blank=True)
    # From the diagnosis of a log: the signature that matched, and what it says to do.
    signature = models.CharField(max_length=200, blank=True)
    advice = MaskedTextField(blank=True)
    # Nothing noticed the fault before the NCCL timeout did.
    timeout_only = models.BooleanField(default=False)
    # Seconds allowed for each phase, as the fleet's budgets stood when the fault occurred.
    budgets = models.JSONField(default=dict, blank=True)
    merged_into = models.ForeignKey(
        "self", models.SET_NULL, null=True, blank=True, related_name="merged"
    )
    # A person split it off or took it out of a merge, so it is never grouped with others again.
    kept_apart = models.BooleanField(default=False)
    # Raised by every edit, so that an edit can say which state it was based on.
    version = models.PositiveIntegerField(default=1)
    details = MaskedJSONField(default=dict, blank=True)
    game_day = models.BooleanField(default=False)
    demo = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200, blank=True)
    import_batch = models.ForeignKey(
        ImportBatch, models.PROTECT, null=True, blank=True, related_name="+"
    )

    objects = WithoutHidden["Incident"]()

    class Meta:
        indexes = [
            models.Index(fields=["-occurred_at", "-id"], name="incident_by_time"),
            models.Index(fields=["fleet", "occurred_at"], name="incident_by_fleet"),
            models.Index(fields=["run", "occurred_at"], name="incident_by_run"),
            models.Index(fields=["status", "-occurred_at"], name="incident_by_status"),
            models.Index(fields=["cause", "-occurred_at"], name="incident_by_cause"),
            models.Index(fields=["signature", "-occurred_at"], name="incident_by_signature"),
            models.Index(
                fields=["cause", "-occurred_at"], condition=EXPLAINED, name="incident_explained"
            ),
            models.Index(fields=["attempt_id"], name="incident_by_attempt"),
        ]

    def __str__(self) -> str:
        return self.title

    @property
    def leaves_job_running(self) -> bool:
        """Whether the job kept running when the fault was found, so that no restart is expected."""
        unarmed_guard = self.details.get("armed") is False
        return unarmed_guard or self.source in self.FOUND_BESIDE_THE_JOB


class IncidentNode(models.Model):
    """A node at fault. Its outage runs from the incident's `occurred_at` to `cleared_at`."""

    incident = models.ForeignKey(Incident, models.CASCADE, related_name="node_links")
    node = models.ForeignKey(Node, models.CASCADE, related_name="incident_links")
    # When the node was fit for work again, often long after the job recovered. Null while down.
    cleared_at = models.DateTimeField(null=True, blank=True)
    # Blank while `cleared_at` merely follows the incident's `recovered_at`.
    cleared_by = models.CharField(max_length=200, blank=True)
    # False for imported history, which says nothing about the node's state today.
    holds = models.BooleanField(default=True)
    # When Slurm took the node out of service. Its return then ends the outage, not the recovery.
    out_since = models.DateTimeField(null=True, blank=True)
    # When a supervisor took the node out of service. The job's recovery does not put it back.
    excluded_at = models.DateTimeField(null=True, blank=True)
    # When it stopped counting as down without being cleared: a job trained on it, or it retired.
    down_until = models.DateTimeField(null=True, blank=True)
    # No record named the node before this incident did, so its name may be a slip.
    made_node = models.BooleanField(default=False)

    objects = WithoutHiddenIncidents["IncidentNode"]()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["incident", "node"], name="node_once_per_incident")
        ]


class Spread(models.Model):
    """A fault that struck many nodes at once. Further reports of it join the same incident."""

    incident = models.ForeignKey(Incident, models.CASCADE, related_name="spreads")
    # The cause or, where none is known, the alert's name.
    fault = models.CharField(max_length=220)
    # The first and the last time at which it struck a node.
    since = models.DateTimeField()
    until = models.DateTimeField(db_index=True)
    # The title of its first report.
    title = MaskedCharField(max_length=500)
    # How many nodes it has, and how many it had when its title and message were last written.
    nodes = models.PositiveIntegerField(default=0)
    nodes_described = models.PositiveIntegerField(default=0)


class Merge(models.Model):
    """What merging one incident into another changed, so that it can be undone."""

    duplicate = models.OneToOneField(Incident, models.CASCADE, related_name="merge")
    into = models.ForeignKey(Incident, models.CASCADE, related_name="+")
    at = models.DateTimeField(default=timezone.now)
    # {field: [old, new]} of `into`, and {node id: [old, new]} of its links.
    fields = MaskedJSONField()
    links = models.JSONField()
    # The keys of the rows that `into` was given, by the name of their relation.
    rows = models.JSONField()


class IncidentReport(models.Model):
    """One automatic report of a fault. Its key makes sending it again harmless."""

    key = models.CharField(max_length=300, primary_key=True)
    request_digest = models.CharField(max_length=32, blank=True)
    incident = models.ForeignKey(Incident, models.CASCADE, related_name="reports")
    source = models.CharField(max_length=12, choices=Incident.Source.choices)
    received_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(fields=["incident", "source"], name="report_by_source")]


class TimelineEntry(models.Model):
    """Something that was said or done about an incident. Entries are only ever added."""

    class Kind(models.TextChoices):
        CREATED = "created"
        REPORT = "report"
        EDIT = "edit"
        COMMENT = "comment"
        EVIDENCE = "evidence"
        NOTE = "note"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    incident = models.ForeignKey(Incident, models.CASCADE, related_name="timeline")
    kind = models.CharField(max_length=10, choices=Kind.choices)
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=200, blank=True)
    text = MaskedTextField(blank=True)
    # {field: [old, new]}, and the incident's version once they were made.
    changes = MaskedJSONField(default=dict, blank=True)
    version = models.PositiveIntegerField(default=1)

    class Meta:
        ordering = ["at"]


class IncidentTerms(models.Model):
    """An incident's words, already split, for the database's full-text index to read."""

    incident = models.OneToOneField(Incident, models.CASCADE, related_name="search_terms")
    terms = models.TextField()
