"""Keeps the storage that telemetry takes bounded."""

from registry.telemetry.batches import forget_old
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    forget_old()
