"""Reminds each fleet of its quarterly game day."""

from kb.models.fleet import Fleet
from registry.game_days.reminders import remind
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    with lease.commit():
        for fleet in Fleet.objects.all():
            remind(fleet)
