from django.db import models
from django.utils import timezone

from kb.models.run import Run
from registry.models.checkpoint import Checkpoint
from registry.rules.retention import MIN_KEPT
from trainkeep_site.core.masking.fields import MaskedTextField


class RunPolicy(models.Model):
    """How a run resumes and what it keeps. A run without a row has the defaults."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="policy")
    # Resume may give a checkpoint that is committed with digests but not yet verified.
    accept_pending = models.BooleanField(default=False)
    # The library and the wrapper may start on a quarantined node. What they save there is tainted.
    allow_quarantined_nodes = models.BooleanField(default=False)
    # 0 turns either limit off.
    restore_bytes_per_second_per_node = models.BigIntegerField(default=2**30)
    restore_stagger_seconds = models.FloatField(default=30)

    keep_last = models.PositiveIntegerField(default=MIN_KEPT)
    keep_days = models.PositiveIntegerField(default=90)
    delete_enabled = models.BooleanField(default=False)
    grace_seconds = models.PositiveIntegerField(default=86_400)

    # Workers copy safe checkpoints on to this s3:// prefix. Empty for none.
    copy_to = models.TextField(blank=True, default="")
    # The least time between the saves of two that are copied.
    copy_every_seconds = models.PositiveIntegerField(default=0)
    # 0 for no limit.
    copy_bytes_per_second = models.BigIntegerField(default=100 * 2**20)
    # This many of the newest copies there stay, even where the plan drops their checkpoints.
    copy_keep_last = models.PositiveIntegerField(default=MIN_KEPT)
    # The folder that a worker has begun to fill, and that is no copy yet.
    unfinished_copy = models.TextField(blank=True, default="")

    override = models.ForeignKey(Checkpoint, models.SET_NULL, null=True, related_name="+")
    override_at = models.DateTimeField(null=True)
    override_by = models.CharField(max_length=200, blank=True)
    override_reason = MaskedTextField(blank=True)


class AcceptedFinding(models.Model):
    """A finding that an operator judged harmless, for one run's checkpoints from then on."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="accepted_findings")
    key = models.TextField()
    reason = MaskedTextField()
    actor = models.CharField(max_length=200)
    accepted_at = models.DateTimeField(default=timezone.now)


class RunEvent(models.Model):
    """The record of what people, retention and supervisors did to a run."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="events")
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, null=True, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=200)
    kind = models.CharField(max_length=30)
    # The id that its reporter gave it, so that it is stored once.
    key = models.UUIDField(null=True, db_index=True)
    text = MaskedTextField()
