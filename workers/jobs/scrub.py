"""Queues the copies that were checked longest ago."""

from datetime import timedelta

from registry.verification.scrub import scrub
from trainkeep_site.core.jobs import Lease

PERIOD = timedelta(minutes=5)


def run(lease: Lease) -> None:
    with lease.commit():
        scrub(PERIOD)
