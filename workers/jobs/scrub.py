"""Queues the copies that were checked longest ago."""

from datetime import timedelta

from kb.jobs import Lease
from registry.verification.scrub import scrub

PERIOD = timedelta(minutes=5)


def run(lease: Lease) -> None:
    with lease.commit():
        scrub(PERIOD)
