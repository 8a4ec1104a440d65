"""Files an incident for each job that has fallen silent."""

from kb.jobs import Lease
from registry.telemetry.heartbeats import file_hangs


def run(lease: Lease) -> None:
    file_hangs()
