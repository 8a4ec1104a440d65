"""Tells people when a job has been down for longer than its budget."""

from kb.jobs import Lease
from kb.notifications.incidents import tell_of_running_overruns


def run(lease: Lease) -> None:
    tell_of_running_overruns()
