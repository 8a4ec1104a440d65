"""Rolls up the step times that one attempt has sent."""

from registry.models.attempt import Attempt
from registry.telemetry.batches import roll_up
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    if attempt := Attempt.objects.select_related("run__fleet").filter(id=lease.job.key).first():
        roll_up(attempt, lease.held)
