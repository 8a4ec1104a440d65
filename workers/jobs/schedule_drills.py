"""Starts the drills that are due, and frees those that wait for a worker that has gone."""

from kb.jobs import Lease
from registry.drills.routing import reroute_stranded
from registry.drills.schedules import start_due_drills


def run(lease: Lease) -> None:
    start_due_drills()
    reroute_stranded()
