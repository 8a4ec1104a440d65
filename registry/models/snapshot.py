from django.db import models

from kb.models.fleet import Fleet
from kb.models.run import Run


class FleetSnapshot(models.Model):
    """One part of a fleet's metrics, as a worker last computed it. It can always be recomputed."""

    class Part(models.TextChoices):
        RELIABILITY = "reliability"
        NODES = "nodes"
        SPARES = "spares"
        ETTR = "ettr"
        AUDIT = "audit"

    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="snapshots")
    part = models.CharField(max_length=12, choices=Part.choices)
    computed_at = models.DateTimeField()
    compute_seconds = models.FloatField()
    # A digest of the format's version and of the inputs that can change without a signal.
    basis = models.CharField(max_length=32)
    data = models.JSONField()

    class Meta:
        db_table = "workers_fleetsnapshot"
        constraints = [
            models.UniqueConstraint(fields=["fleet", "part"], name="one_snapshot_per_part")
        ]


class RunSnapshot(models.Model):
    """A run's metrics. The fleet's are the sum of its runs' tallies."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="snapshot")
    computed_at = models.DateTimeField()
    basis = models.CharField(max_length=32)
    # It ended before the longest sliding window, so only a change to its records can move it.
    settled = models.BooleanField()
    # It reports its own checkpoints and is running, or stopped unfinished within the last week.
    under_way = models.BooleanField()
    ettr = models.FloatField(null=True)
    metrics = models.JSONField()
    interval = models.JSONField()
    tally = models.JSONField()

    class Meta:
        db_table = "workers_runsnapshot"


class Change(models.Model):
    """A write that the snapshots do not yet include.

    Rows are only added, and removed once a snapshot includes them. So writers never wait for each
    other, and a change made during a computation is not lost. The ids are not foreign keys, because
    deleting a record is itself a change.
    """

    fleet_id = models.BigIntegerField(db_index=True)
    run_id = models.BigIntegerField(null=True)
    # Otherwise it touched one run's attempts or checkpoints, and no outage.
    outages = models.BooleanField()

    class Meta:
        db_table = "workers_change"
