"""Queues a turn of copying for each run whose policy calls for one."""

from registry.replication.sweeping import queue_due_copies
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    queue_due_copies()
