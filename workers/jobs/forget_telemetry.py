"""Keeps the storage that telemetry takes bounded."""

from kb.jobs import Lease
from registry.telemetry.batches import forget_old


def run(lease: Lease) -> None:
    forget_old()
