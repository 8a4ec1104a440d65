"""Starts the drills that are due, and frees those that wait for a worker that has gone."""

from registry.drills.routing import reroute_stranded
from registry.drills.schedules import start_due_drills
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    start_due_drills()
    reroute_stranded()
