from django.db import models


class Cluster(models.Model):
    """A Slurm cluster, and how far `trainkeep slurm sync` has read its accounting."""

    name = models.CharField(max_length=200, unique=True)
    synced_until = models.DateTimeField(null=True)
    # The same for the jobs that no trainer reported, which are read only if asked for.
    all_jobs_until = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name


class Allocation(models.Model):
    """One start of a Slurm job, as the accounting has it. It holds one or more attempts."""

    # Slurm's word for how it ended, such as NODE_FAIL. Empty while it runs.
    state = models.CharField(max_length=32, blank=True)
    queued_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)
    node_count = models.PositiveIntegerField(default=0)
    gpus = models.PositiveIntegerField(null=True)
    # Its nodes that went down while it ran, as {name: Unix time}.
    lost_nodes = models.JSONField(default=dict)
    # A step exited with an error, even if the batch script did not.
    had_failed_step = models.BooleanField(default=False)
