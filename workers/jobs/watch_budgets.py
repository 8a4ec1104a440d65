"""Tells people when a job has been down for longer than its budget, or a fault has spread."""

from kb.incidents.spreading import describe_spreads
from kb.notifications.incidents import tell_of_running_overruns
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    describe_spreads()
    tell_of_running_overruns()
