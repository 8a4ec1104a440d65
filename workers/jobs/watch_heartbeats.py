"""Files an incident for each job that has fallen silent, and closes those of jobs that are back."""

from registry.attempts.failures import close_recovered
from registry.telemetry.heartbeats import file_hangs
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    file_hangs()
    close_recovered()
