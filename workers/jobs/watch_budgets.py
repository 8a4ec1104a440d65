"""Tells people when a job has been down for longer than its budget."""

from kb.notifications.incidents import tell_of_running_overruns
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    tell_of_running_overruns()
