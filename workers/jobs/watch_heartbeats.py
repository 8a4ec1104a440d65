"""Files an incident for each job that has fallen silent."""

from registry.telemetry.heartbeats import file_hangs
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    file_hangs()
